"""The private parts of Inductor that a direct call needs, and nothing else."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from fxcast.codegen.gpu.launching import Launcher, kernel_in
from fxcast.codegen.gpu.ops import device_of
from fxcast.passes.compat import example_size


class Buffer(NamedTuple):
    """A tensor of the generated code. Its address is C++, and its sizes are expressions."""

    address: str
    shape: Sequence[Any]
    strides: Sequence[Any]
    dtype: torch.dtype


Writer = Callable[[list[Buffer | None], Callable[[Any], str]], str]
"""Gives a call's C++, from its inputs and then its result, and from what spells an expression."""


class _Call(ir.ExternKernelOut):
    write: Writer
    is_given: list[bool]
    preamble: str

    def codegen(self, wrapper: Any) -> None:
        if self.preamble not in wrapper.header.getvalue():
            wrapper.header.splice(self.preamble)
        buffers = iter(map(_buffer, (*self.inputs, self)))
        operands = [next(buffers) if is_given else None for is_given in (*self.is_given, True)]
        wrapper.writeline(self.write(operands, wrapper.codegen_sizevar))


def _buffer(node: Any) -> Buffer:
    layout = node.get_layout()
    address = f"fxcast_address({node.get_name()})"
    if layout.offset != 0:
        offset = V.graph.wrapper_code.codegen_sizevar(layout.offset * layout.dtype.itemsize)
        address = f"{address} + ({offset})"
    return Buffer(address, layout.size, layout.stride, layout.dtype)


def add_call(inputs: Sequence[Any], preamble: str, write: Writer) -> Any:
    """Lowers the current node. Its result is laid out as its fake value is."""
    fake = V.graph.current_node.meta["val"]
    sizes, strides = (convert_shape_to_inductor(one) for one in (fake.shape, fake.stride()))
    layout = ir.FixedLayout(fake.device, fake.dtype, sizes, strides)
    given = [one for one in inputs if one is not None]
    call = _Call(layout, given, python_kernel_name="fxcast", cpp_kernel_name="fxcast")
    call.write, call.preamble = write, preamble
    call.is_given = [one is not None for one in inputs]
    return ir.TensorBox.create(call)


def fixed(size: Any) -> int:
    """With a guard, if it is dynamic."""
    return V.graph.sizevars.guard_int(size)


def contiguous(tensor: Any) -> Any:
    if tensor is None:
        return None
    return ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(tensor))


def with_contiguous_rows(tensor: Any) -> Any:
    if tensor is None:
        return None
    stored = ir.ExternKernel.realize_input(tensor)
    _, layout = ir.as_storage_and_layout(stored, freeze=True)
    has_rows = V.graph.sizevars.statically_known_equals(layout.stride[-1], 1)
    return stored if has_rows else contiguous(stored)


def example_rows() -> int:
    """Those of the current node's result, in the call being compiled."""
    return example_size(math.prod(V.graph.current_node.meta["val"].shape[:-1]))


def contiguous_box(tensor: Any) -> Any:
    stored = contiguous(tensor)
    return stored if stored is None or isinstance(stored, ir.TensorBox) else ir.TensorBox(stored)


def as_integers(codes: Any) -> Any:
    return lowering.to_dtype_bitcast(codes, torch.uint8) if codes.dtype.is_floating_point else codes


def boxed(arguments: Any) -> Any:
    return tree_map_only(ir.IRNode, contiguous_box, arguments)


class InductorsLauncher(Launcher):
    def empty(self, shape: Sequence[Any], dtype: torch.dtype, by_column: bool = False) -> Any:
        sizes = [sympy.sympify(size) for size in shape]
        strides = [1, sizes[0]] if by_column else ir.FlexibleLayout.contiguous_strides(sizes)
        return lowering.empty_strided(sizes, strides, dtype=dtype, device=self.device)

    def is_one(self, size: Any) -> bool:
        return V.graph.sizevars.statically_known_equals(size, 1)

    def zeros(self, size: Any, dtype: torch.dtype) -> Any:
        zeros = lowering.full([size], 0, dtype=dtype, device=self.device)
        zeros.realize()
        return zeros

    def launch(
        self, source: str, grid: Sequence[Any], arguments: Mapping[str, Any], warps: int = 4
    ) -> None:
        import triton

        # torch's table of kernels is saved with precompiled graphs, so it cannot hold ours.
        class Launch(ir.UserDefinedTritonKernel):
            def get_kernel_and_metadata(self) -> Any:
                return kernel_in(source), [triton.Config({}, num_warps=warps)], [], []

        known = inspect.signature(ir.UserDefinedTritonKernel.__init__).parameters
        empty: Any = {"kernel_idx": -1, "tma_descriptor_metadata": {}, "launch_kwargs": ()}
        rest = {name: one for name, one in empty.items() if name in known}
        named = {
            name: int(x) if isinstance(x, sympy.Integer) else x for name, x in arguments.items()
        }
        Launch(grid=[(*grid, 1, 1)[:3]], kernel_args=named, **rest)


def lower_directly(
    op: OpOverload, in_cpp: Callable[..., Any] | None, on_a_gpu: Callable[..., Any] | None
) -> None:
    """Where neither applies, or gives None, Inductor calls `op` itself."""
    usual = lowering.fallback_handler(op)

    def lower(first: Any, *rest: Any) -> Any:
        direct = on_a_gpu
        if device_of(first).type == "cpu":
            direct = in_cpp if V.graph.cpp_wrapper and not V.graph.aot_mode else None
        result = direct(first, *rest) if direct else None
        return usual(first, *rest) if result is None else result

    if torch.Tag.needs_contiguous_strides in op.tags:
        lowering.add_layout_constraint(op, lowering.require_contiguous_strides)
    lowering.register_lowering(op, type_promotion_kind=None)(lower)
