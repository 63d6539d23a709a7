import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

from tests.eager import BF16, FP16, amp, assert_same, leaves
from tests.mutants import RANDOM, Mutant
from tests.tracing import Traced


def simplified(function, *inputs):
    """The graph after the pass, once its results are seen to be eager's."""
    traced = Traced(function, *inputs)
    want = function(*inputs)
    assert_same(traced.result, want)
    if isinstance(want, torch.Tensor):
        assert traced.result.stride() == want.stride()
    return traced.after("simplify")


def bf16(*shape):
    return torch.randn(shape).to(BF16)


def test_a_round_trip_through_a_wider_dtype_is_removed():
    assert_expected_inline(
        simplified(lambda x: x.float().to(BF16) @ x, bf16(2, 2)),
        """\
%0: bf16[2, 2] = input
%1: bf16[2, 2] = mm(%0, %0)
return [%1]
# shortened: the step bf16 -> fp32 changes no value
# removed: the value already has this dtype""",
    )


def test_an_exact_step_is_skipped():
    assert_expected_inline(
        simplified(lambda x: x.float().half(), bf16(3)),
        """\
%0: bf16[3] = input
%1: fp16[3] = cast(%0, fp16)
return [%1]
# shortened: the step bf16 -> fp32 changes no value""",
    )


@pytest.mark.parametrize(
    ("start", "step", "end"),
    [
        (torch.float32, FP16, torch.float32),
        (torch.float32, BF16, FP16),
        (BF16, FP16, BF16),
        (FP16, BF16, torch.float32),
        (torch.float64, torch.float32, FP16),
        (FP16, torch.float8_e5m2, FP16),
    ],
)
def test_a_step_that_can_change_a_value_stays(start, step, end):
    x = torch.tensor([1 + 2**-9, 6e4, 1e5, 1e-9]).to(start)
    assert "#" not in simplified(lambda x: x.to(step).to(end), x)


def test_a_removed_round_trip_still_returns_a_copy():
    x = bf16(3)
    assert Traced(lambda x: x.float().to(BF16), x).result.data_ptr() != x.data_ptr()


def test_duplicates_are_shared():
    def attention(x, q, k):
        with amp():
            return x @ q, x @ k

    assert_expected_inline(
        simplified(attention, *torch.randn(3, 2, 2).unbind()),
        """\
%0: fp32[2, 2] = input
%1: fp32[2, 2] = input
%2: fp32[2, 2] = input
%3: bf16[2, 2] = cast(%1, bf16)
%4: bf16[2, 2] = cast(%0, bf16)
%5: bf16[2, 2] = mm(%4, %3)
%6: bf16[2, 2] = cast(%2, bf16)
%7: bf16[2, 2] = mm(%4, %6)
return [%5, %7]
# shared: convert_element_type_1 is the same cast""",
    )


def test_duplicates_that_the_caller_gets_stay_apart():
    a, b = Traced(lambda x: (x.half(), x.half()), torch.ones(3)).result
    assert a.data_ptr() != b.data_ptr()


def test_a_checkpointed_cast_is_not_shared_with_a_saved_one():
    def twice(x, w):
        return checkpoint(torch.matmul, x, w, use_reentrant=False) @ w

    with amp():
        traced = Traced(twice, *leaves((2, 2), (2, 2)))
    assert not [one for one in traced.stage("simplify").decisions if one.what == "shared"]


def test_narrowing_moves_before_a_concatenation():
    golden = simplified(lambda a, b: torch.cat([a, b]).half(), torch.randn(2), torch.randn(3))
    assert_expected_inline(
        golden,
        """\
%0: fp32[2] = input
%1: fp32[3] = input
%2: fp16[2] = cast(%0, fp16)
%3: fp16[3] = cast(%1, fp16)
%4: fp16[5] = cat([%2, %3])
return [%4]
# moved: cat now moves the narrower dtype""",
    )


def test_narrowing_moves_before_a_view_and_is_then_shared():
    def tied(w):
        with amp():
            return w @ w.T

    assert_expected_inline(
        simplified(tied, torch.randn(2, 3)),
        """\
%0: fp32[2, 3] = input
%1: bf16[2, 3] = cast(%0, bf16)
%2: bf16[3, 2] = permute(%1, [1, 0])
%3: bf16[2, 2] = mm(%1, %2)
return [%3]
# moved: permute now moves the narrower dtype
# shared: convert_element_type_default is the same cast""",
    )


def test_widening_moves_behind_a_gather():
    golden = simplified(lambda table, index: table.float()[index], bf16(9, 2), torch.tensor([4, 1]))
    assert_expected_inline(
        golden,
        """\
%0: bf16[9, 2] = input
%1: int64[2] = input
%2: bf16[2, 2] = index(%0, [%1])
%3: fp32[2, 2] = cast(%2, fp32)
return [%3]
# moved: index now moves the narrower dtype""",
    )


def test_widening_moves_behind_a_concatenation():
    golden = simplified(lambda a, b: torch.cat([a.float(), b.float()]), bf16(2), bf16(3))
    assert_expected_inline(
        golden,
        """\
%0: bf16[2] = input
%1: bf16[3] = input
%2: bf16[5] = cat([%0, %1])
%3: fp32[5] = cast(%2, fp32)
return [%3]
# moved: cat now moves the narrower dtype""",
    )


def test_a_whole_table_is_not_cast_for_a_few_rows():
    few = torch.tensor([4, 1])
    assert "#" not in simplified(lambda table, index: table[index].half(), torch.randn(9, 2), few)


def test_a_view_that_the_caller_gets_keeps_its_strides():
    assert "#" not in simplified(lambda x: x.float()[:, :2], bf16(3, 4))


MUTANTS = [
    Mutant(
        "simplify",
        "a rounding step is skipped",
        "if not nodes.widens(step):",
        "if not nodes.is_cast(step):",
        RANDOM,
    ),
    Mutant(
        "simplify",
        "casts to different dtypes are shared",
        "operand(cast), dtype_of(cast), _section",
        "operand(cast), _section",
        RANDOM,
    ),
]
