"""Stacked experts as codes: shrunk, and kept by the option "weights"."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from fxcast.codegen.quant.reference import rounded
from fxcast.codegen.quant.scheme import WEIGHT_SCHEMES
from fxcast.passes.weights.shrunk import ShrunkWeight
from tests.eager import BF16, assert_same, fxcast_compile
from tests.gpu.fixtures import on_gpus

TOLERANCES = {"int4": 0.015, "int8": 0.015, "e4m3": 0.005}
"""For int4's rows in int8, a kept int8 weight's balanced channels, and bf16's roundings."""


class Experts(nn.Module):
    num_experts = 4

    def __init__(self, is_transposed=False, outputs=96):
        super().__init__()
        shape = (64, outputs) if is_transposed else (outputs, 64)
        self.is_transposed, self.up = is_transposed, nn.Parameter(torch.randn(4, *shape).to(BF16))

    def forward(self, x, ends):
        stack = self.up if self.is_transposed else self.up.transpose(-2, -1)
        return F.grouped_mm(x, stack, offs=ends), torch.bmm(x.view(4, -1, 64), stack)


def inputs(device="cpu"):
    ends = torch.tensor([1, 1, 30, 40], dtype=torch.int32, device=device)
    return torch.randn(40, 64, device=device).to(BF16), ends


def expected(model, name, x, ends):
    stack = (model.up.mT if model.is_transposed else model.up).detach().cpu()
    stack = torch.stack([rounded(one, WEIGHT_SCHEMES[name]) for one in stack]).mT
    x, runs = x.cpu().float(), ends[:-1].tolist()
    grouped = torch.cat([a @ b for a, b in zip(x.tensor_split(runs), stack, strict=True)])
    return grouped.to(BF16), (x.view(4, -1, 64) @ stack).to(BF16)


@pytest.mark.parametrize(
    ("name", "is_transposed"), [("int4", False), ("int8", True), ("e4m3", False)]
)
def test_a_shrunk_stack_multiplies_by_its_codes_and_is_saved(tmp_path, name, is_transposed):
    model, given = Experts(is_transposed), inputs()
    want = expected(model, name, *given)
    fxcast.shrink(model, name)
    fxcast.save(model, tmp_path)
    fxcast.load(model := Experts(is_transposed), tmp_path)
    with torch.profiler.profile() as profile:
        assert_same(model(*given), want, TOLERANCES[name])
    assert "fxcast::shrunk_rows" not in {one.name for one in profile.events()}
    assert isinstance(one := model.up[torch.tensor(2)], ShrunkWeight)
    assert torch.equal(one.dequantize(), model.up.dequantize()[2])
    assert torch.equal(model.up.transpose(0, 1) + 0, model.up.dequantize().transpose(0, 1))


def test_experts_whose_outputs_would_share_a_panel_stay():
    model = nn.Sequential(Experts(outputs=40), nn.Linear(32, 32))
    fxcast.shrink(model, "int4")
    assert type(model[0].up) is nn.Parameter


def check_kept(name, device):
    model, given = Experts().to(device), inputs(device)
    compiled = fxcast_compile(model, weights=name)
    for _ in range(2):
        with torch.no_grad(), torch.profiler.profile() as profile:
            got = [one.cpu() for one in compiled(*given)]
        assert_same(got, expected(model, name, *given), TOLERANCES[name])
        model.up.data[2].neg_()
    return {one.name for one in profile.events()}


@pytest.mark.parametrize("name", TOLERANCES)
@pytest.mark.quick(name=["int4"])
def test_the_option_keeps_a_stack(name):
    assert "fxcast::kept_groups" in check_kept(name, "cpu")


@on_gpus("name", [("H100", "int4"), ("A100", "e4m3"), ("L4", "int8")], quick=[("H100", "int4")])
def test_inductor_launches_the_kernel_on_a_gpu(gpu, name):
    assert "fxcast::kept_groups" not in check_kept(name, "cuda")
    assert gpu.has_instruction("mma")
