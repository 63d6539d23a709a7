"""Runs kernels on tensors: builds each once, checks its operands, and lays them out.

A kernel sees flat memory. A tensor that is dense in any order of its dimensions is used where it
lies, and any other is copied first. Nothing here is seen by autograd.
"""

import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from . import cpu
from .cpp_target import CppKernel
from .emit import KernelUnavailableError
from .ir import ELEMENT, Kernel, Load
from .triton_target import TritonKernel, hardware_of

_reported: set[tuple[str, str]] = set()


class BuiltKernel(Protocol):
    """What a target makes of a kernel. It trusts its operands to be dense and laid out alike."""

    def launch(self, *tensors: Tensor) -> None: ...

    def launch_group(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None: ...


def build(kernel: Kernel, device: torch.device) -> BuiltKernel:
    """`kernel`, ready to launch on `device`; raises KernelUnavailableError if it cannot be."""
    built = _try_build(kernel, device)
    if isinstance(built, str):
        raise KernelUnavailableError(f"cannot run '{kernel}' on {device}: {built}")
    return built


def unsupported(kernel: Kernel, device: torch.device | str) -> str | None:
    """Why `kernel` cannot run on `device`, or None if it can. Finds out by building it."""
    built = _try_build(kernel, torch.device(device))
    return built if isinstance(built, str) else None


def report_fallback(what: str, device: torch.device, reason: str) -> None:
    """Warns, at the user's call and once for each type of device, that no kernel is in use."""
    if (what, device.type) in _reported:
        return
    _reported.add((what, device.type))
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fxcast."):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"{what} on {device.type}: {reason}", stacklevel=level)


def run(
    kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Computes the outputs, which unless given have the strides of `inputs[0].to(dtype)`.

    A given output may be one of the inputs, but may not otherwise overlap one.
    """
    _check_operands(kernel, inputs, outputs)
    built = build(kernel, inputs[0].device)
    if outputs is None:
        outputs = [torch.empty_like(inputs[0], dtype=output.dtype) for output in kernel.outputs]
    else:
        torch.autograd.graph.increment_version(outputs)

    # An index other than `i` counts in row-major order; otherwise any dense order will do.
    whole, indexed = _inputs_by_access(kernel)
    first = outputs[0]
    keeps_order = not indexed and _is_dense(first)
    like = first if keeps_order or first.is_contiguous() else first.new_empty(first.shape)

    sources = [
        _arranged(input, like) if number in whole else input.resolve_neg().contiguous()
        for number, input in enumerate(inputs)
    ]
    targets = [
        output if _lies_like(output, like) else torch.empty_like(like, dtype=output.dtype)
        for output in outputs
    ]
    built.launch(*sources, *targets)
    for output, target in zip(outputs, targets, strict=True):
        if target is not output:
            output.detach().copy_(target)
    return list(outputs)


def run_group(kernel: Kernel, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`run(kernel, [tensor])[0]` for each of `tensors`, in one launch."""
    if not kernel.is_groupable:
        raise ValueError(f"a group needs one elementwise input and one output, unlike '{kernel}'")
    if not tensors:
        return []
    device, source, target = tensors[0].device, kernel.inputs[0], kernel.outputs[0].dtype
    built = build(kernel, device)
    inputs, outputs = [], []
    for tensor in tensors:
        _check_tensor(kernel, tensor, source, device)
        output = torch.empty_like(tensor, dtype=target)
        inputs.append(_arranged(tensor, output))
        outputs.append(output)
    built.launch_group(inputs, outputs)
    return outputs


@functools.cache
def _try_build(kernel: Kernel, device: torch.device) -> BuiltKernel | str:
    """The built kernel or the reason for its failure, so that neither is worked out twice."""
    try:
        if device.type == "cpu":
            return CppKernel(kernel, cpu.instruction_set())
        if device.type == "cuda":
            return TritonKernel(kernel, hardware_of(device))
    except KernelUnavailableError as error:
        return str(error)
    return f"there are no kernels for {device.type} devices"


@functools.cache
def _inputs_by_access(kernel: Kernel) -> tuple[frozenset[int], tuple[Load, ...]]:
    """The inputs that are read element by element, and the loads that have another index."""
    whole = frozenset(load.input for load in kernel.loads if load.is_elementwise)
    return whole, tuple(load for load in kernel.loads if not load.is_elementwise)


@functools.lru_cache(maxsize=1024)
def _last_index(load: Load, size: int) -> int:
    return int(load.index.subs(ELEMENT, size - 1))


def _check_operands(
    kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None
) -> None:
    if len(inputs) != len(kernel.inputs):
        raise ValueError(f"'{kernel}' takes {len(kernel.inputs)} inputs, not {len(inputs)}")
    if outputs is not None and len(outputs) != len(kernel.outputs):
        raise ValueError(f"'{kernel}' has {len(kernel.outputs)} outputs, not {len(outputs)}")
    device, shape, size = inputs[0].device, inputs[0].shape, inputs[0].numel()
    for input, dtype in zip(inputs, kernel.inputs, strict=True):
        _check_tensor(kernel, input, dtype, device)
    for tensor, output in zip(outputs or (), kernel.outputs, strict=False):
        _check_tensor(kernel, tensor, output.dtype, device)

    whole, indexed = _inputs_by_access(kernel)
    for tensor in (*(inputs[number] for number in whole), *(outputs or ())):
        if tensor.shape != shape:
            raise ValueError(f"'{kernel}' needs shape {list(shape)}, not {list(tensor.shape)}")
    for load in indexed:
        available = inputs[load.input].numel()
        if size and _last_index(load, size) >= available:
            raise ValueError(f"{load} reads past the {available} elements of its input")


def _check_tensor(kernel: Kernel, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if tensor.dtype is not dtype or tensor.device != device:
        raise ValueError(
            f"'{kernel}' needs {dtype} on {device}, not {tensor.dtype} on {tensor.device}"
        )
    # As after FSDP has freed a parameter.
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise RuntimeError(f"'{kernel}' was given a tensor whose data is not allocated")


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory, each once."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _lies_like(tensor: Tensor, dense: Tensor) -> bool:
    """Whether the memory of `tensor` holds its values in the order of `dense`."""
    if tensor.is_neg():
        return False
    return (tensor.is_contiguous() and dense.is_contiguous()) or tensor.stride() == dense.stride()


def _arranged(tensor: Tensor, dense: Tensor) -> Tensor:
    if _lies_like(tensor, dense):
        return tensor
    return torch.empty_like(dense, dtype=tensor.dtype).copy_(tensor.detach())
