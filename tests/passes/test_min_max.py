import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.eager import BF16, amp, assert_same, fxcast_compile
from tests.gpu.fixtures import on_gpu, skip_without
from tests.mutants import Mutant


def bounded(x, y, w):
    results = x.relu(), x.clamp(-1, 0.5), x.maximum(y), x.minimum(y.to(BF16)), x.amin(-1, True)
    return F.linear(sum(results), w), *results


def run(**options):
    x, y = torch.randn(2, 16, 32, device="cuda")
    x[1, 3], x[2, 4], y[3, 5] = -torch.nan, -torch.inf, torch.nan
    inputs = [x, y, nn.Parameter(torch.randn(16, 32, device="cuda"))]
    options["scaling"] = "tensor"  # Inductor's own kernels store these codes
    with amp(device="cuda"), torch.no_grad():
        got = fxcast_compile(bounded, matmul="int8", matmul_min_size=0, **options)(*inputs)
        assert_same(got[1:], bounded(*inputs)[1:])


def test_selects_give_the_same_results_without_the_instruction(gpu):
    run()
    gpu.require_safe_stores()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Inductor writes selects itself")
def test_without_the_pass_the_gpus_kernels_are_found_at_risk():
    skip_without()
    with pytest.raises(AssertionError, match="is at risk"), on_gpu():
        run(disable=["selects"])


_ON_A_GPU = "tests/gpu/test_matmul.py"

MUTANTS = [
    Mutant("selects", "a clamp keeps its instruction", "_INSTRUCTION.sub(r", "re.sub('$^', r"),
    Mutant("selects", "a softmax keeps it", ", maximum=ours.maximum)", ")", _ON_A_GPU),
    Mutant("selects", "the two are swapped", "minimum=ours.minimum", "minimum=ours.maximum"),
]
