from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxcast.passes.matmul.hardware import H100
from tests.eager import BF16, amp, assert_same
from tests.mutants import Mutant
from tests.tracing import Traced

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")


def test_a_gpu_gets_selects_and_integer_peaks_with_the_same_results():
    def bounded(x, y, w):
        return F.linear(x, w), x.relu(), x.clamp(-1, 0.5), x.maximum(y), x.minimum(y.to(BF16))

    x, y = torch.randn(2, 16, 32)
    x[1, 3], x[2, 4], y[3, 5] = -torch.nan, -torch.inf, torch.nan
    inputs = [x, y, nn.Parameter(torch.randn(16, 32))]
    with amp(), torch.no_grad():
        on_a_cpu = Traced(bounded, *inputs, matmul="e4m3")
        on_a_gpu = Traced(bounded, *inputs, matmul="e4m3", cpu=replace(H100, formats=()))
    assert [len(one.stage("selects").decisions) for one in (on_a_cpu, on_a_gpu)] == [0, 5]
    assert_same(on_a_gpu.result, on_a_cpu.result)


MUTANTS = [Mutant("selects", "a bound's NaN is lost", "aten.ne.Tensor", "aten.lt.Tensor")]
