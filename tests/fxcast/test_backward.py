"""Backward runs as eager's does when it is called outside autocast."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.eager import (
    BF16,
    FP16,
    ONE_BF16_ROUNDING,
    amp,
    assert_matches_eager,
    assert_same,
    fxcast_compile,
    leaves,
    no_weight_cache,
    outputs_and_gradients,
)

FP32_ERROR = 1e-6


def island(x, w):
    with amp(enabled=False):
        return (x @ w) @ w


def operands():
    return leaves((8, 24), (24, 24))


def test_an_fp32_island_has_fp32_gradients():
    assert_matches_eager(island, operands(), region=amp, tolerance=FP32_ERROR, fullgraph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_island_stays_fp32_when_it_is_recomputed(reentrant):
    def recomputed(x, w):
        return checkpoint(island, x, w, use_reentrant=reentrant)

    assert_matches_eager(recomputed, operands(), region=amp, tolerance=FP32_ERROR, fullgraph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_in_the_region_of_its_call(reentrant):
    def recomputed(x, w):
        with amp(FP16):
            return checkpoint(lambda x, w: (x @ w).relu() @ w, x, w, use_reentrant=reentrant)

    assert_matches_eager(recomputed, operands(), region=amp, tolerance=2**-10, fullgraph=True)


def product_function(forward_decorator, backward_decorator):
    class Product(torch.autograd.Function):
        @staticmethod
        @forward_decorator
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        @backward_decorator
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad.float() @ b.T, a.T @ grad.float()

    return lambda a, b: Product.apply(a, b)


def undecorated(function):
    return function


CUSTOM_BWD = torch.amp.custom_bwd(device_type="cpu")
DECORATORS = {
    "cast_inputs": (torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32), CUSTOM_BWD),
    "forward's state": (torch.amp.custom_fwd(device_type="cpu"), CUSTOM_BWD),
    "none": (undecorated, undecorated),
}


@pytest.mark.parametrize("name", DECORATORS)
def test_a_custom_backward_runs_in_the_state_that_its_decorator_asks_for(name):
    function = product_function(*DECORATORS[name])
    inputs = [torch.randint(-900, 900, x.shape).float().requires_grad_() for x in operands()]
    assert_matches_eager(function, inputs, region=amp, tolerance=1e-4, fullgraph=True)


@pytest.mark.parametrize("flag", [True, False])
def test_each_branch_of_a_cond_has_its_own_precision(flag):
    def low(x, w):
        with amp(FP16):
            return (x @ w).float()

    inputs = operands()
    compiled = fxcast_compile(lambda *args: torch.cond(args[0], island, low, args[1:]))
    got = outputs_and_gradients(compiled, [torch.tensor(flag), *inputs], amp)
    with no_weight_cache():
        want = outputs_and_gradients(island if flag else low, inputs, amp)
    assert_same(got, want, FP32_ERROR if flag else 1e-4)


@torch.library.custom_op("fxcast_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, grad: grad * 2)
torch.library.register_autocast(triple, "cpu", FP16)


def test_a_custom_op_follows_its_registered_rule():
    def both(x):
        with amp():
            inside = triple(x)
        return inside, triple(x)

    inside, outside, _ = assert_matches_eager(both, leaves((9,)), fullgraph=True)
    assert (inside.dtype, outside.dtype) == (FP16, torch.float32)


def test_grad_scaler_skips_the_steps_that_it_skips_in_eager():
    def train(model, call):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler, scales = torch.amp.GradScaler("cpu", init_scale=2.0**20), []
        for _ in range(8):
            with amp(FP16):
                loss = call(x).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, list(model.parameters())

    x = torch.randn(4, 16)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
    twin = copy.deepcopy(model)
    want = train(model, model)
    assert 2.0**20 > want[0][-2] == want[0][-1]
    assert_same(train(twin, fxcast_compile(twin)), want, 2**-10)


def test_a_weight_used_in_two_dtypes_gets_each():
    def twice(x, w):
        with torch.autocast("cpu", dtype=FP16, cache_enabled=True):
            inner = x @ w
        return inner, x @ w

    got = fxcast_compile(twice)
    with amp():
        assert [y.dtype for y in got(*operands())] == [FP16, BF16]


def test_a_convolution_block_trains_as_in_eager():
    block = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1))
    assert_matches_eager(block, leaves((2, 4, 9, 9)), region=amp, tolerance=ONE_BF16_ROUNDING)


def test_the_first_backward_may_run_under_another_autocast(monkeypatch):
    monkeypatch.setattr("fxcast.passes.context.emulated_dtypes", lambda: (BF16, FP16))

    def gradient(function, region):
        x = inputs.clone().requires_grad_()
        y = function(x)
        with region:
            y.backward(torch.ones_like(y))
        return x.grad

    inputs, square = torch.randn(48, 48), amp(BF16)(lambda x: x @ x)
    got = gradient(fxcast_compile(square), amp(FP16))
    assert_same(got, gradient(square, amp(enabled=False)), ONE_BF16_ROUNDING)


def test_a_nested_compile_region_has_the_precision_of_each_call():
    square = torch.compiler.nested_compile_region(lambda x: x @ x)

    def twice(x):
        with amp(FP16):
            half = square(x)
        with amp(enabled=False):
            return half, square(x)

    inputs = [torch.randint(-5, 5, (8, 8)).float().requires_grad_()]
    assert_matches_eager(twice, inputs, region=amp, tolerance=2**-10, fullgraph=True)
