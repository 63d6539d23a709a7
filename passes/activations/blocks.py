"""Which values of a saved tensor share a scale. A block never spans two tokens."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen.quant.reference import padded
from fxcast.codegen.quant.scheme import BLOCK
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import operand, value

_NARROWEST, _FEWEST_CHANNELS = 32, 16


@dataclass(frozen=True)
class Blocks:
    """With its dimensions in `order`, the tensor is a stack of `length` x `stride` matrices.

    Each of their columns is a row of the model, such as one token's channels.
    """

    tensor: Tensor
    order: list[int]
    length: Any
    stride: Any

    @classmethod
    def of(cls, base: fx.Node, weights: set[fx.Node]) -> "Blocks":
        tensor = value(base)
        dim, length = _channels(base, weights) or (None, tensor.shape[-1])
        # Around convolutions Inductor lays images out with channels last, whatever was traced.
        if tensor.dim() == 4 and dim in (1, None) and _has_images(base.graph):
            has_few = compat.example_size(tensor.shape[1]) < _FEWEST_CHANNELS
            length = tensor.shape[1:].numel() if has_few else tensor.shape[1]
            return cls(tensor, [0, 2, 3, 1], length, 1)
        stride = tensor.stride(-1 if dim is None else dim)
        return cls(tensor, _memory_order(tensor), length, 1 if _are_equal(length, 1) else stride)

    @property
    def width(self) -> int:
        """Inductor's code is best where blocks fill a row, and vectors fill a block."""
        if not isinstance(self.length, int):
            return BLOCK
        widths = [one for one in range(_NARROWEST, BLOCK + 1) if self.length % one == 0]
        return max(widths, key=lambda one: (one % 16 == 0, one), default=min(self.length, BLOCK))

    @property
    def encoded_bytes(self) -> int:
        length = compat.example_size(self.length)
        elements = compat.example_size(self.tensor.numel())
        return elements + elements // length * -(-length // self.width) * torch.float32.itemsize

    def split(self, x: Tensor) -> Tensor:
        """A row for each block."""
        rows = x.permute(self.order).reshape(self._stack).mT.reshape(self._rows)
        return padded(rows, [1 if self._is_whole else self.width]).reshape(-1, self.width)

    def unpadded(self, blocks: Tensor) -> Tensor:
        """A row for each of the model's."""
        rows = blocks.reshape(self._rows[0], -1)
        return rows if self._is_whole else aten.slice.Tensor(rows, 1, 0, self.length).contiguous()

    def joined(self, rows: Tensor) -> Tensor:
        """With the tensor's shape. Its dimensions lie in `order`."""
        count, length, stride = self._stack
        flat: Tensor = rows.view(count, stride, length).mT.reshape(
            [self.tensor.shape[dim] for dim in self.order]
        )
        return flat.permute([*map(self.order.index, range(flat.dim()))])

    def laid_out(self, x: Tensor) -> Tensor:
        """With the strides that were traced."""
        traced = _memory_order(self.tensor)
        return x.permute(traced).contiguous().permute([*map(traced.index, range(x.dim()))])

    @property
    def _stack(self) -> tuple[Any, Any, Any]:
        return self.tensor.numel() // (self.length * self.stride), self.length, self.stride

    @property
    def _rows(self) -> tuple[Any, Any]:
        return self.tensor.numel() // self.length, self.length

    @property
    def _is_whole(self) -> bool:
        return statically_known_true(self.length % self.width == 0)


def _has_images(graph: fx.Graph) -> bool:
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    return any(value(one).dim() == 4 for one in convolutions)


def _memory_order(tensor: Tensor) -> list[int]:
    strides = list(map(compat.example_size, tensor.stride()))
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def _channels(node: fx.Node, weights: set[fx.Node], steps: int = 0) -> tuple[int, Any] | None:
    """The dimension that holds the nearest product's outputs, and how many of them lie in a run."""
    tensor = value(node)
    inputs = [one for one in node.all_input_nodes if isinstance(value(one), Tensor)]
    if node.target is operator.getitem and nodes.is_view(node):  # a part of a split
        inputs = [operand(operand(node))]
    elif nodes.is_opaque(node):
        sides = [one in weights for one in inputs if value(one).dim() > 1][:2]
        if len(sides) < 2 or tensor.dim() < 2:
            return None
        dim = tensor.dim() - (2 if sides == [True, False] else 1)
        dim = 1 if node.target in nodes.CONVOLUTIONS else dim
        return dim, tensor.shape[dim]
    if not inputs or steps == nodes.MOST_VIEWS:
        return None
    source = max(inputs, key=lambda one: (one not in weights, nodes.elements(one)))
    if not (found := _channels(source, weights, steps + 1)):
        return None
    before, (dim, length) = value(source), found
    if nodes.is_view(node):
        alike = (
            at for at in range(tensor.dim()) if _are_equal(tensor.stride(at), before.stride(dim))
        )
        dim = max(alike, key=lambda at: compat.example_size(tensor.shape[at]), default=-1)
    elif before.dim() != tensor.dim():
        dim = -1
    if dim < 0 or _are_equal(tensor.shape[dim], 1):
        return None
    return dim, length if _are_equal(tensor.shape[dim] % length, 0) else tensor.shape[dim]


def _are_equal(one: Any, other: Any) -> bool:
    return statically_known_true(one == other)
