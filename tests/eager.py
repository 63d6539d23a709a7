"""Compares compiled functions with eager, which defines what is correct."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

ONE_BF16_ROUNDING = 2**-7
"""A bound on the relative error when sums are taken in another order and then rounded."""


def amp(dtype=BF16, enabled=True, device="cpu"):
    return torch.autocast(device, dtype=dtype, enabled=enabled)


def leaves(*shapes, dtype=FP32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def fxcast_compile(function, **options):
    arguments = {key: options.pop(key) for key in ("fullgraph", "dynamic") if key in options}
    return torch.compile(function, backend="fxcast", options=options, **arguments)


@contextlib.contextmanager
def no_weight_cache():
    """Eager's cache ignores the dtype, so the reference runs without it."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _copy(x):
    if isinstance(x, torch.nn.Parameter):
        return torch.nn.Parameter(x.detach().clone(), x.requires_grad)
    return x.detach().clone().requires_grad_(x.requires_grad)


def outputs_and_gradients(function, inputs, region=contextlib.nullcontext, parameters=()):
    """Forward inside `region`, and backward outside it, on copies of `inputs`."""
    inputs = tree_map_only(torch.Tensor, _copy, list(inputs))
    with region():
        outputs = tree_leaves(function(*inputs))
    wanted = [x for x in (*tree_leaves(inputs), *parameters) if getattr(x, "requires_grad", False)]
    roots = [y for y in outputs if getattr(y, "requires_grad", False)]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=generator).to(y.device, y.dtype) for y in roots]
    for leaf in wanted:
        leaf.grad = None
    torch.autograd.backward(roots, seeds)
    return outputs + [leaf.grad for leaf in wanted]


def relative_error(got, want):
    got, want = got.detach().double(), want.detach().double()
    finite = want.isfinite()
    return ((got - want)[finite].norm() / want[finite].norm().clamp_min(1e-300)).item()


def assert_same(got, want, tolerance=0.0):
    """Equal dtypes, shapes and non-finite entries, and a relative L2 error within `tolerance`."""
    for position, (ours, theirs) in enumerate(
        zip(tree_leaves(got), tree_leaves(want), strict=True)
    ):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"result {position}"
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {position}"
        for kind in (torch.isnan, torch.isposinf, torch.isneginf):
            same = torch.equal(kind(ours.double()), kind(theirs.double()))
            assert same, f"result {position}: {kind.__name__} differs"
        error = relative_error(ours, theirs)
        assert error <= tolerance, f"result {position}: relative error {error:.1e}"


def assert_matches_eager(
    function, inputs, *, tolerance=0.0, region=contextlib.nullcontext, **options
):
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    with no_weight_cache():
        want = outputs_and_gradients(function, inputs, region, parameters)
    got = outputs_and_gradients(fxcast_compile(function, **options), inputs, region, parameters)
    assert_same(got, want, tolerance)
    return got
