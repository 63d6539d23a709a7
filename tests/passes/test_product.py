import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.eager import BF16, FP16, amp, assert_same, leaves, outputs_and_gradients
from tests.mutants import Mutant
from tests.tracing import Traced


def test_a_few_rows_read_the_fp32_weight_directly():
    inputs = torch.randn(1, 128), torch.randn(256, 128), torch.randn(256)
    with amp():
        traced = Traced(F.linear, *inputs)
        assert_same(traced.result, F.linear(*inputs), 2**-10)
    assert_expected_inline(
        traced.after("product"),
        """\
%0: fp32[1, 128] = input
%1: fp32[256, 128] = input
%2: fp32[256] = input
%3: bf16[256] = round_to(%2, bf16)
%4: bf16[1, 128] = round_to(%0, bf16)
%5: fp32[1, 128] = cast(%4, fp32)
%6: fp32[1, 256] = product(%5, %1, True, bf16, False)
%7: fp32[256] = cast(%3, fp32)
%8: fp32[1, 256] = add(%6, %7)
%9: bf16[1, 256] = round_to(%8, bf16)
return [%9]
# widened: its 16-bit weight is converted as it is read
# fused: into the product that reads it""",
    )


@pytest.mark.parametrize(("emulated", "is_fused"), [([], False), ([BF16], True)])
def test_many_rows_are_fused_only_without_matrix_instructions(emulated, is_fused):
    with amp():
        traced = Traced(F.linear, torch.ones(9, 512), torch.ones(512, 512), emulated=emulated)
    assert ("product(" in traced.stage("product").graph) == is_fused


def test_a_users_rounding_before_autocasts_is_not_lost():
    x, w = torch.eye(128)[:1], torch.full((128, 128), 1e5)
    with amp():
        assert not Traced(lambda x, w: x @ w.half(), x, w).result.isfinite().any()


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_training_reads_the_weight_that_it_saved(dtype):
    inputs, traces = leaves((12, 512), (520, 512), (520,)), []

    def fused(*inputs):
        traces.append(Traced(F.linear, *inputs, emulated=[dtype]))
        return traces[0].result

    got = outputs_and_gradients(fused, inputs, lambda: amp(dtype))
    want = outputs_and_gradients(F.linear, inputs, lambda: amp(dtype))
    assert_same(got, want, torch.finfo(dtype).eps / 8)
    for phase in ("forward", "backward"):
        assert "product(" in traces[0].stage("product", phase).graph


MUTANTS = [
    Mutant("product", "the bias is dropped", "if node.target is aten.addmm.default:", "if False:"),
]
