import torch
import torch.distributed._functional_collectives as functional
from expecttest import assert_expected_inline

from tests.mutants import Mutant
from tests.tracing import Traced

E4M3 = torch.float8_e4m3fn


def test_fp8_that_only_moves_goes_as_bytes(group):
    traced = Traced(lambda x: functional.all_gather_tensor(x, 0, group), torch.ones(4).to(E4M3))
    assert_expected_inline(
        traced.after("transport"),
        """\
%0: e4m3[4] = input
%1: uint8[4] = view(%0, uint8)
%2: uint8[8] = all_gather_into_tensor(%1, 2, '0')
%3: uint8[8] = wait_tensor(%2)
%4: e4m3[8] = view(%3, e4m3)
return [%4]
# sent as bytes: fp8 is only a storage format""",
    )


def test_fp8_is_reduced_in_fp32(group):
    traced = Traced(lambda x: functional.all_reduce(x, "sum", group), torch.ones(4).to(E4M3))
    assert_expected_inline(
        traced.after("transport"),
        """\
%0: e4m3[4] = input
%1: fp32[4] = cast(%0, fp32)
%2: fp32[4] = all_reduce(%1, 'sum', '0')
%3: fp32[4] = wait_tensor(%2)
%4: e4m3[4] = cast(%3, e4m3)
return [%4]
# reduced in fp32: fp8 is only a storage format""",
    )


MUTANTS = [
    Mutant("transport", "fp8 is summed as bytes", "if transfer.name in MOVES:", "if True:"),
]
