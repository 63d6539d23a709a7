import pytest
import torch
import torch.distributed._functional_collectives as functional
from expecttest import assert_expected_inline

from tests.eager import BF16
from tests.mutants import Mutant
from tests.tracing import Traced

X = torch.ones(4, 128)


def test_an_all_reduce_sends_fp8_and_overlaps_what_it_did(group):
    c10d = torch.ops._c10d_functional

    def overlapped(x):
        pending = c10d.all_reduce(x, "avg", group.group_name)
        other = x.sin()
        return c10d.wait_tensor(pending), other

    traced = Traced(overlapped, X, wire="e4m3")
    assert_expected_inline(
        traced.after("collectives"),
        """\
%0: fp32[4, 128] = input
%1: e4m3[2, 272] = encode(%0, 'e4m3', 2, 256)
%2: e4m3[2, 272] = all_to_all_single(%1, [1, 1], [1, 1], '0')
%3: fp32[4, 128] = sin(%0)
%4: e4m3[2, 272] = wait_tensor(%2)
%5: e4m3[1, 272] = recode_sum(%4, 'e4m3', 256, 0.5)
%6: e4m3[2, 272] = all_gather_into_tensor(%5, 2, '0')
%7: e4m3[2, 272] = wait_tensor(%6)
%8: fp32[4, 128] = decode(%7, 'e4m3', 256, [4, 128], fp32)
return [%8, %3]
# compressed: all_reduce sends e4m3""",
    )
    assert_expected_inline(
        traced.after("transport"),
        """\
%0: fp32[4, 128] = input
%1: e4m3[2, 272] = encode(%0, 'e4m3', 2, 256)
%2: uint8[2, 272] = view(%1, uint8)
%3: uint8[2, 272] = all_to_all_single(%2, [1, 1], [1, 1], '0')
%4: fp32[4, 128] = sin(%0)
%5: uint8[2, 272] = wait_tensor(%3)
%6: e4m3[2, 272] = view(%5, e4m3)
%7: e4m3[1, 272] = recode_sum(%6, 'e4m3', 256, 0.5)
%8: uint8[1, 272] = view(%7, uint8)
%9: uint8[2, 272] = all_gather_into_tensor(%8, 2, '0')
%10: uint8[2, 272] = wait_tensor(%9)
%11: e4m3[2, 272] = view(%10, e4m3)
%12: fp32[4, 128] = decode(%11, 'e4m3', 256, [4, 128], fp32)
return [%12, %4]
# sent as bytes: fp8 is only a storage format
# sent as bytes: fp8 is only a storage format""",
    )


def test_a_reduce_scatter_absorbs_the_casts_beside_it(group):
    def scatter(x):
        return functional.reduce_scatter_tensor(x.float(), "sum", 0, group).half()

    assert_expected_inline(
        Traced(scatter, X.to(BF16), wire="e5m2").after("collectives"),
        """\
%0: bf16[4, 128] = input
%1: e5m2[2, 272] = encode(%0, 'e5m2', 2, 256)
%2: e5m2[2, 272] = all_to_all_single(%1, [1, 1], [1, 1], '0')
%3: e5m2[2, 272] = wait_tensor(%2)
%4: fp16[2, 128] = decode_sum(%3, 'e5m2', 256, [2, 128], fp16, 1.0)
return [%4]
# compressed: reduce_scatter_tensor sends e5m2
# fused: into encode
# fused: into decode""",
    )


def test_an_all_to_all_keeps_its_splits(group):
    traced = Traced(
        lambda x: functional.all_to_all_single(x, [1, 2], [1, 3], group), X, wire="e4m3"
    )
    assert_expected_inline(
        traced.after("collectives"),
        """\
%0: fp32[4, 128] = input
%1: e4m3[4, 144] = encode(%0, 'e4m3', 4, 128)
%2: e4m3[3, 144] = all_to_all_single(%1, [1, 2], [1, 3], '0')
%3: e4m3[3, 144] = wait_tensor(%2)
%4: fp32[3, 128] = decode(%3, 'e4m3', 128, [3, 128], fp32)
return [%4]
# compressed: all_to_all_single sends e4m3""",
    )


def test_a_coalesced_gather_compresses_its_large_members(group):
    def gather(*tensors):
        return functional.all_gather_into_tensor_coalesced(list(tensors), group)

    traced = Traced(gather, X, torch.ones(1), X + 1, wire="e4m3", wire_min_bytes=1024)
    assert_expected_inline(
        traced.after("collectives"),
        """\
%0: fp32[4, 128] = input
%1: fp32[1] = input
%2: fp32[4, 128] = input
%3: e4m3[1, 528] = encode(%0, 'e4m3', 1, 512)
%4: e4m3[1, 528] = encode(%2, 'e4m3', 1, 512)
%5 = all_gather_into_tensor_coalesced([%3, %4], 2, '0')
%6: e4m3[2, 528] = %5[0]
%7: e4m3[2, 528] = %5[1]
%8 = all_gather_into_tensor_coalesced([%1], 2, '0')
%9: fp32[2] = %8[0]
%10: e4m3[2, 528] = wait_tensor(%6)
%11: fp32[8, 128] = decode(%10, 'e4m3', 512, [8, 128], fp32)
%12: fp32[2] = wait_tensor(%9)
%13: e4m3[2, 528] = wait_tensor(%7)
%14: fp32[8, 128] = decode(%13, 'e4m3', 512, [8, 128], fp32)
return [%11, %12, %14]
# compressed: all_gather_into_tensor sends e4m3
# not compressed: not known to reach wire_min_bytes
# compressed: all_gather_into_tensor sends e4m3""",
    )


def test_a_users_overflow_happens_before_encoding(group):
    traced = Traced(lambda x: functional.all_reduce(x.half(), "sum", group), X, wire="e4m3")
    assert "round_to(%0, fp16)" in traced.stage("collectives").graph


@pytest.mark.parametrize(
    ("x", "op", "why"),
    [
        (X, "max", "the op is MAX, not SUM or AVG"),
        (X.long(), "sum", "not floating-point"),
        (X[:1], "sum", "not known to reach wire_min_bytes"),
    ],
)
def test_what_is_not_compressed_says_why(group, x, op, why):
    def reduce(x):
        return functional.all_reduce(x, op, group)

    stage = Traced(reduce, x, wire="e4m3", wire_min_bytes=1024).stage("collectives")
    assert [(one.what, one.why) for one in stage.decisions] == [("not compressed", why)]


def test_nothing_is_lossy_without_a_wire(group):
    traced = Traced(lambda x: functional.all_reduce(x, "sum", group), X)
    assert traced.stage("collectives").graph == traced.stage("input", "joint").graph


MUTANTS = [
    Mutant(
        "collectives",
        "an average becomes a sum",
        "factor_of(_reduce_op(transfer), self.ranks)",
        "1.0",
        "tests/passes/test_collectives.py tests/fxcast/distributed/test_compiled.py",
    ),
]
