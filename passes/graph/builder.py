"""Adds nodes to a graph, and never the same computation twice."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes


class Builder:
    """Nodes go before `place`, which must only move towards the end of the graph."""

    def __init__(self, place: fx.Node, like: fx.Node | None = None) -> None:
        """They take on the origin of `like`, or else that of `place`."""
        self.place, self._like = place, like
        self._built: dict[object, fx.Node] = {}

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        # What a checkpoint computes again must stay apart from what is saved.
        key = op, repr(args), repr(kwargs), self.place.meta.get("ac_graph_id")
        if key not in self._built:
            self._built[key] = nodes.insert(self.place, op, *args, like=self._like, **kwargs)
            self._built[key].meta.pop("fxcast_cast", None)
        return self._built[key]

    def shape(self, tensor: fx.Node) -> list[Any]:
        """Each size, as a number if it is static and else as a node."""
        return [self._size(tensor, dim) for dim in range(nodes.value(tensor).dim())]

    def _size(self, tensor: fx.Node, dim: int) -> Any:
        size = nodes.value(tensor).shape[dim]
        expression = compat.expression(size)
        if expression.is_number:
            return int(expression)
        if expression not in self._built:
            self._built[expression] = self(aten.sym_size.int, tensor, dim)
        return self._built[expression]

    def arithmetic(self, op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        is_static = isinstance(left, int) and isinstance(right, int)
        return op(left, right) if is_static else self(op, left, right)

    def blocks(self, size: Any, block: int) -> Any:
        """How many blocks cover `size`."""
        stretched = self.arithmetic(operator.add, size, block - 1)
        return self.arithmetic(operator.floordiv, stretched, block)

    def padded(self, tensor: fx.Node, multiples: Sequence[int]) -> fx.Node:
        """`tensor` with zeros added, so that its last sizes divide by `multiples`."""
        pads: list[Any] = []
        for dim in range(-1, -len(multiples) - 1, -1):
            size, multiple = self.shape(tensor)[dim], multiples[dim]
            if multiple == 1:
                pads += [0, 0]
                continue
            whole = self.arithmetic(operator.mul, self.blocks(size, multiple), multiple)
            pads += [0, self.arithmetic(operator.sub, whole, size)]
        return self(aten.constant_pad_nd.default, tensor, pads) if any(pads) else tensor

    def cropped(self, tensor: fx.Node, shape: Sequence[Any]) -> fx.Node:
        for dim, (size, wanted) in enumerate(zip(self.shape(tensor), shape, strict=True)):
            if size != wanted:
                tensor = self(aten.slice.Tensor, tensor, dim, 0, wanted)
        return tensor

    def permuted(self, tensor: fx.Node, order: list[int]) -> fx.Node:
        return tensor if order == sorted(order) else self(aten.permute.default, tensor, order)

    def transposed(self, matrices: fx.Node) -> fx.Node:
        *stack, rows, columns = range(nodes.value(matrices).dim())
        order = [*stack, columns, rows]
        if matrices.target is aten.permute.default and matrices.args[1] == order:
            return nodes.operand(matrices)
        return self(aten.permute.default, matrices, order)

    def contiguous(self, tensor: fx.Node) -> fx.Node:
        if nodes.is_contiguous(nodes.value(tensor)):
            return tensor
        return self(aten.clone.default, tensor, memory_format=torch.contiguous_format)

    def cast(self, tensor: fx.Node, dtype: torch.dtype) -> fx.Node:
        return tensor if nodes.dtype_of(tensor) == dtype else self(compat.CONVERT, tensor, dtype)
