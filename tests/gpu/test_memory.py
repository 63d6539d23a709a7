"""The code that a GPU gets for `weights` and `activations` runs, and reads only the narrow copy."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from bench.layers import GatedMLP, stepper
from fxcast.codegen.quant.reference import rounded
from fxcast.codegen.quant.scheme import INT4
from tests import recipes
from tests.eager import BF16, amp, assert_same, fxcast_compile, outputs_and_gradients
from tests.gpu.fixtures import on_gpus
from tests.gpu.models import MODELS

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")

TO_A_ROUNDING = 2**-8


@on_gpus(
    "weights, matmul",
    [
        (name, weights, matmul)
        for name, weights in itertools.product(MODELS, ("keep", "int8", "e4m3", "int4"))
        for matmul in dict.fromkeys([None, weights if weights in ("int8", "e4m3") else None])
        if (name, matmul) != ("A100", "e4m3")
    ],
    quick=[("H100", "keep", None), ("A100", "int8", "int8")],
)
def test_kept_weights_serve_any_number_of_rows(gpu, weights, matmul):
    layer = nn.Linear(200, 150).cuda()
    compiled = fxcast_compile(layer, weights=weights, matmul=matmul)

    def reference(x):
        if weights == "keep":
            return layer(x)
        if weights == "int4":
            return F.linear(x, rounded(layer.weight, INT4), layer.bias)
        if matmul and len(x) >= 128:
            return recipes.linear(x, *layer.parameters(), recipe=(matmul, "row"))
        x, weight = recipes.balanced(x.to(BF16), layer.weight, weights)
        if matmul == "int8":
            x, weight = recipes.rotated(x).to(BF16), recipes.rotated(weight)
        return (x.double() @ recipes.rounded(weight, weights, "row").T + layer.bias).to(BF16)

    for count in (1, 130, 17, 300):
        x = torch.randn(count, 200, device="cuda")
        with torch.inference_mode(), amp(device="cuda"):
            assert_same(compiled(x), reference(x), TO_A_ROUNDING)
        with torch.no_grad():
            layer.weight[70].neg_()
    gpu.require_products(2 if matmul else 0)
    assert any(name == "kernel" for name, *_ in gpu.kernels) == (weights != "keep")


@on_gpus("weights", [("A100", "int8")])
def test_a_mask_may_leave_no_row(gpu, weights):
    layer, x = nn.Linear(64, 32).cuda(), torch.randn(5, 64, device="cuda")
    options = {"weights": weights, "matmul": weights, "matmul_min_size": 0, "fullgraph": True}
    with torch.no_grad(), amp(device="cuda"):
        assert fxcast_compile(lambda x: layer(x[x[:, 0] > 9]), **options)(x).shape == (0, 32)


@on_gpus("weights", [("H100", "keep"), ("H100", "int8")], quick=[("H100", "keep")])
def test_a_convolution_is_served(gpu, weights):
    net = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).cuda().eval()
    x = torch.randn(2, 8, 9, 9, device="cuda")
    with torch.inference_mode(), amp(device="cuda"):
        assert_same(fxcast_compile(net, weights=weights)(x), net(x), 2 * TO_A_ROUNDING)


@on_gpus(
    "activations, matmul, error",
    [
        (name, activations, matmul, error)
        for name in MODELS
        for activations, error in (("e4m3", 0.05), ("int8", 0.015))
        for matmul in (None, activations)
        if (name, activations) != ("A100", "e4m3")
    ],
    quick=[("H100", "e4m3", None, 0.05)],
)
def test_a_relu_is_saved_in_8_bits(gpu, activations, matmul, error):
    model = nn.Sequential(nn.Linear(96, 200), nn.ReLU(), nn.Linear(200, 96)).cuda()
    inputs = [torch.randn(210, 96, device="cuda", requires_grad=True)]

    def trained(**options):
        torch.compiler.reset()
        compiled = fxcast_compile(model, matmul=matmul, matmul_min_size=0, **options)
        region = amp(device="cuda")
        return outputs_and_gradients(compiled, inputs, lambda: region, model.parameters())

    with fxcast.explaining() as report:
        got = trained(activations=activations)
    want = trained()
    assert_same(got[0], want[0])
    assert_same(got, want, error)
    assert matmul or f"saved in {activations}" in [one.what for one in report.decisions()]


@pytest.mark.parametrize("name", ["e4m3", "int8"])
@pytest.mark.long
def test_saving_in_8_bits_adds_no_pass_over_memory(name, counting):
    with counting("H100") as counted:
        model, x = GatedMLP(256, 1024).cuda(), torch.empty(8192, 256, device="cuda")
        wide, narrow = (
            counted(stepper(model, x, True, backend="fxcast", options=options))
            for options in ({}, {"activations": name})
        )
    assert narrow.saved_bytes < 0.4 * wide.saved_bytes
    assert narrow.all_bytes < 1.08 * wide.all_bytes
