"""The backend with no lossy option, on a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxcast
from tests.eager import (
    BF16,
    FP16,
    ONE_BF16_ROUNDING,
    amp,
    assert_matches_eager,
    assert_same,
    no_weight_cache,
    outputs_and_gradients,
)
from tests.fxcast.test_roundings import USER_ROUNDINGS, chain, edges
from tests.gpu.fixtures import needs_gpu, needs_real_gpu

pytestmark = needs_gpu


def gpu_amp(dtype=BF16, enabled=True):
    return amp(dtype, enabled, "cuda")


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.LayerNorm(96), nn.Linear(96, 64)).cuda()


def rows(*shape):
    return torch.randn(shape or (32, 64), device="cuda", requires_grad=True)


@pytest.mark.parametrize("name", USER_ROUNDINGS)
@pytest.mark.quick(name=["overflow", "to fp8", "before a reduction"])
def test_a_rounding_that_the_user_wrote_survives(name):
    assert_matches_eager(USER_ROUNDINGS[name], [edges().cuda()])


def test_strict_numerics_round_after_every_op():
    x, y = torch.randn(2, 999, device="cuda", dtype=BF16)
    assert_matches_eager(chain, [x, y], numerics="strict")


def test_regions_of_two_dtypes_and_an_island():
    def regions(x, w):
        with gpu_amp(FP16):
            inner = (x @ w).softmax(-1)
        with gpu_amp(enabled=False):
            return inner, x @ w

    got = assert_matches_eager(regions, [rows(), rows(64, 64)], region=gpu_amp, tolerance=1e-4)
    assert got[0].dtype == torch.float32


def test_a_convolution_trains():
    net = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 1)).cuda()
    assert_matches_eager(net, [rows(2, 8, 9, 9)], region=gpu_amp, tolerance=ONE_BF16_ROUNDING)


def test_the_float8_idiom_runs_in_our_kernel():
    def to_float8(x, scale):
        return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    inputs = [torch.randn(512, 512, device="cuda", dtype=BF16), torch.tensor(99.0, device="cuda")]
    with fxcast.explaining() as report:
        assert_matches_eager(to_float8, inputs)
    assert report.cast_counts()["in fxcast kernels"] == 2


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=needs_real_gpu)])
def test_weights_that_change_between_steps_are_seen(mode):
    model, x = mlp(), rows()
    compiled, parameters = torch.compile(model, backend="fxcast", mode=mode), [*model.parameters()]
    for _ in range(4):
        with no_weight_cache():
            want = copy.deepcopy(
                [y.detach() for y in outputs_and_gradients(model, [x], gpu_amp, parameters)]
            )
        assert_same(
            outputs_and_gradients(compiled, [x], gpu_amp, parameters), want, 2 * ONE_BF16_ROUNDING
        )
        with torch.no_grad(), gpu_amp():
            for _ in range(3):
                assert_same(compiled(x), want[0], ONE_BF16_ROUNDING)
        model[0].weight.data.mul_(-1.5)


def test_relaunches_keep_sizes_and_alignments_apart():
    base = torch.randn((1 << 20) + 9, device="cuda")
    for _ in range(2):
        for x in (base, base[1:], base[:100], base[3:50], base[4:]):
            assert torch.equal(fxcast.cast(x, BF16), x.to(BF16))
        assert_same(fxcast.cast([base[1:], base[:7]], FP16), [base[1:].half(), base[:7].half()])


@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_trains(is_masked):
    def attention(q, k, v):
        mask = torch.ones(24, 24, dtype=torch.bool, device="cuda").tril() if is_masked else None
        heads = (one.unflatten(-1, (-1, 16)).transpose(1, 2) for one in (q, k, v))
        return F.scaled_dot_product_attention(*heads, mask, is_causal=not is_masked)

    inputs = [rows(2, 24, 64) for _ in range(3)]
    got = assert_matches_eager(attention, inputs, region=gpu_amp, tolerance=ONE_BF16_ROUNDING)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(got, outputs_and_gradients(attention, inputs, gpu_amp), ONE_BF16_ROUNDING)
