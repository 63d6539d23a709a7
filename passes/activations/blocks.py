"""Which values of a saved tensor share a scale. A block never spans two tokens, or two images."""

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
from fxcast.passes.graph.nodes import value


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
        # Around convolutions Inductor lays images out with channels last, whatever was traced.
        convolutions = base.graph.find_nodes(op="call_function", target=aten.convolution.default)
        if tensor.dim() == 4 and convolutions:
            return cls(tensor, [0, 2, 3, 1], tensor.shape[1:].numel(), 1)
        like, dim = _channels(base, weights) or (tensor, -1)
        is_single = compat.example_size(like.shape[dim]) == 1
        return cls(
            tensor, _memory_order(tensor), like.shape[dim], 1 if is_single else like.stride(dim)
        )

    @property
    def width(self) -> int:
        """Inductor's code is best where blocks fill a row, and vectors fill a block."""
        if not isinstance(self.length, int):
            return BLOCK
        widths = [one for one in range(BLOCK // 4, BLOCK + 1) if self.length % one == 0]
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


def _memory_order(tensor: Tensor) -> list[int]:
    strides = list(map(compat.example_size, tensor.stride()))
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def _channels(node: fx.Node, weights: set[fx.Node]) -> tuple[Tensor, int] | None:
    """The product whose result lies in memory as `node` does, and the dimension of its outputs."""
    for _ in range(nodes.MOST_VIEWS):
        if node.target in nodes.CONVOLUTIONS:
            return value(node), 1
        inputs = [one for one in node.all_input_nodes if isinstance(value(one), Tensor)]
        if nodes.is_opaque(node):
            sides = [one in weights for one in inputs if value(one).dim() > 1][:2]
            is_product = len(sides) == 2 and value(node).dim() > 1
            return (value(node), -2 if sides == [True, False] else -1) if is_product else None
        alike = (one for one in inputs if _lies_alike(one, node))
        if (source := next(alike, None)) is None:
            return None
        node = source
    return None


def _lies_alike(source: fx.Node, node: fx.Node) -> bool:
    before, after = value(source), value(node)
    if not statically_known_true(before.numel() == after.numel()):
        return False
    if nodes.is_view(node):
        return nodes.is_dense(before)
    return before.dim() == after.dim() and nodes.same_strides(before, after)
