import torch
from expecttest import assert_expected_inline

from tests.eager import BF16, amp, leaves
from tests.mutants import Mutant
from tests.tracing import Traced


def test_the_users_rounding_is_pinned_and_autocasts_is_not():
    def mixed(x):
        with amp():
            return x.half().float() @ x

    assert_expected_inline(
        Traced(mixed, torch.ones(2, 2)).after("pin"),
        """\
%0: fp32[2, 2] = input
%1: fp16[2, 2] = round_to(%0, fp16)
%2: bf16[2, 2] = cast(%0, bf16)
%3: bf16[2, 2] = cast(%1, bf16)
%4: bf16[2, 2] = mm(%3, %2)
return [%4]
# pinned: the user wrote this rounding""",
    )


def test_the_gradient_of_a_widening_rounds_too():
    traced = Traced(lambda x: x.float(), *leaves((3,), dtype=BF16))
    assert_expected_inline(
        traced.after("pin"),
        """\
%0: bf16[3] = input
%1: fp32[3] = input
%2: fp32[3] = cast(%0, fp32)
%3: bf16[3] = round_to(%1, bf16)
return [%2, %3]
# pinned: the user wrote this rounding""",
    )


def test_an_assignment_to_a_narrower_tensor_is_a_rounding():
    def assign(x):
        buffer = torch.empty(3, dtype=BF16)
        buffer[:] = x
        return buffer

    assert_expected_inline(
        Traced(assign, torch.ones(3)).after("pin"),
        """\
%0: fp32[3] = input
%1: bf16[3] = empty([3], dtype=bf16, device=device(type='cpu'), pin_memory=False)
%2: bf16[3] = round_to(%0, bf16)
%3: bf16[3] = copy(%1, %2)
return [%3]
# pinned: the user wrote this rounding""",
    )


def test_constants_and_scatters_round():
    def constants(x):
        halves = torch.full((3,), 0.1, dtype=BF16)
        return torch.slice_scatter(halves, x, 0, 0, 2), torch.arange(3).to(BF16)

    assert_expected_inline(
        Traced(constants, torch.ones(2)).after("pin"),
        """\
%0: fp32[2] = input
%1: bf16[3] = full([3], 0.10009765625, dtype=bf16, device=device(type='cpu'), pin_memory=False)
%2: bf16[2] = round_to(%0, bf16)
%3: bf16[3] = slice_scatter(%1, %2, 0, 0, 2)
%4: int64[3] = iota(3, start=0, step=1, dtype=int64, device=device(type='cpu'), requires_grad=False)
%5: fp32[3] = cast(%4, fp32)
%6: bf16[3] = round_to(%5, bf16)
return [%3, %6]
# pinned: the user wrote this rounding
# pinned: the user wrote this rounding""",
    )


MUTANTS = [
    Mutant(
        "pin",
        "fp16 is forgotten",
        "(torch.float16, torch.bfloat16, torch.float32)",
        "(torch.bfloat16, torch.float32)",
    ),
]
