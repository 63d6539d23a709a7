"""`fxcast.cast`: `Tensor.to(dtype)` on the vectorized kernels."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fxcast.codegen import launch
from fxcast.codegen.compat import is_plain, ops_are_observed
from fxcast.codegen.emit import CONVERTIBLE
from fxcast.codegen.ir import cast_kernel
from fxcast.codegen.layout import storage_holds
from fxcast.codegen.memo import Memo

_DTYPES = frozenset(format.dtype for format in CONVERTIBLE)

# Below this many elements, an autograd node written in Python costs more than a kernel saves.
_SMALLEST_DIFFERENTIABLE = 1 << 16

# From here on, a cast takes long enough to bear the cost of being remembered in vain.
_SMALLEST_REMEMBERED = 1 << 16

_single_plans: Memo[launch.Plan] = Memo()
# For each list that was one group: its plan, and whether any of it required a gradient.
_list_plans: Memo[tuple[launch.Plan, bool]] = Memo()


@overload
def cast(tensors: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]: ...
def cast(tensors: Tensor | Sequence[Tensor], dtype: torch.dtype) -> Tensor | list[Tensor]:
    """Casts a tensor, or each of a list of tensors, to `dtype`.

    The result has the bits, the strides and the gradient of `tensor.to(dtype)`, except that a NaN
    may come out as another NaN. A tensor that already has `dtype` is returned as it is. A list
    takes one launch for each device and source dtype in it.

    Casts among fp32, bf16, fp16, e4m3fn and e5m2, of ordinary CPU and CUDA tensors, run on
    fxcast's kernels. Any other cast, and one that is being traced, is `Tensor.to` itself.
    """
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, such as torch.bfloat16, not {dtype!r}")
    if isinstance(tensors, Tensor):
        if is_compiling() or ops_are_observed():
            return tensors.to(dtype)
        return _cast_one(tensors, dtype)

    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"expected a tensor or a list of tensors, not {type(tensors).__name__}")
    observed = is_compiling() or ops_are_observed()
    if not observed and (known := _list_plans.get(dtype, tensors)):
        plan, requires_grad = known
        if not (requires_grad and torch.is_grad_enabled()) and (results := plan.run_group(tensors)):
            return results
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"item {position} is not a tensor but {type(tensor).__name__}")
    return [tensor.to(dtype) for tensor in tensors] if observed else _cast_many(tensors, dtype)


def _cast_one(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    size = tensor.numel()
    differentiable = tensor.requires_grad and torch.is_grad_enabled()
    remembers = type(size) is int and size >= _SMALLEST_REMEMBERED
    plan = _single_plans.get((dtype, size), (tensor,)) if remembers else None
    if plan is not None and storage_holds(tensor, size):
        result = plan.allocate(*plan.layouts[0])
        plan.launch(tensor, result)
        return _with_gradient(tensor, result) if differentiable else result

    if not is_plain(tensor) or (differentiable and size < _SMALLEST_DIFFERENTIABLE):
        return tensor.to(dtype)
    built = _built_cast(tensor.dtype, dtype, tensor.device)
    if built is None:
        return tensor.to(dtype)

    result = torch.empty_like(tensor, dtype=dtype)
    # The general checks in `run` would double the time of a small cast.
    dense = tensor.is_contiguous() or tensor.stride() == result.stride()
    if dense and storage_holds(tensor, size):
        built.launch(tensor, result)
        if remembers:
            _single_plans.put((dtype, size), (tensor,), launch.Plan(built.launch, [result]))
    else:
        launch.run(cast_kernel(tensor.dtype, dtype), [tensor], [result])
    return _with_gradient(tensor, result) if differentiable else result


def _cast_many(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    results = list(tensors)
    groups = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if is_plain(tensor):
            groups[tensor.dtype, tensor.device].append(position)
        else:
            results[position] = tensor.to(dtype)

    recording = torch.is_grad_enabled()
    for (source, device), positions in groups.items():
        group = [tensors[position] for position in positions]
        if _built_cast(source, dtype, device) is None:
            for position, tensor in zip(positions, group, strict=True):
                results[position] = tensor.to(dtype)
            continue
        kernel = cast_kernel(source, dtype)
        outputs = launch.run_group(kernel, group)
        plan = launch.group_plan(kernel, group) if len(group) == len(tensors) else None
        if plan is not None and not _list_plans.get(dtype, group):
            _list_plans.put(dtype, group, (plan, any(tensor.requires_grad for tensor in group)))
        for position, tensor, output in zip(positions, group, outputs, strict=True):
            differentiable = recording and tensor.requires_grad
            results[position] = _with_gradient(tensor, output) if differentiable else output
    return results


@functools.cache
def _built_cast(
    source: torch.dtype, target: torch.dtype, device: torch.device
) -> launch.BuiltKernel | None:
    """The kernel for a cast, or None where `Tensor.to` is to do it."""
    if source == target or source not in _DTYPES or target not in _DTYPES:
        return None
    kernel = cast_kernel(source, target)
    reason = launch.unsupported(kernel, device)
    if reason is None:
        return launch.build(kernel, device)
    launch.report_fallback("fxcast.cast is using Tensor.to", device, reason)
    return None


def _with_gradient(tensor: Tensor, result: Tensor) -> Tensor:
    # In a tuple, autograd does not take `result` for an input and return a view of it.
    recorded: Tensor = _Cast.apply(tensor, (result,))
    return recorded


class _Cast(torch.autograd.Function):
    """Records a cast that is already computed.

    Each tensor of a group gets its own node, so a backward pass through one leaves the rest alone.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, computed: tuple[Tensor]) -> Tensor:
        ctx.source = tensor.dtype
        ctx.set_materialize_grads(False)
        return computed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if gradient is None else cast(gradient, ctx.source), None
