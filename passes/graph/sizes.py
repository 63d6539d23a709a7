"""Arithmetic on sizes, which are numbers where they are static and nodes where they are not."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes


@dataclass(frozen=True)
class Size:
    argument: Any
    """The number or the node, as an op takes it."""
    before: fx.Node
    """Where the nodes go that compute other sizes from this one."""

    def __add__(self, other: "Size | int") -> "Size":
        return self._apply(operator.add, other)

    def __mul__(self, other: "Size | int") -> "Size":
        return self._apply(operator.mul, other)

    def __floordiv__(self, other: "Size | int") -> "Size":
        return self._apply(operator.floordiv, other)

    def _apply(self, op: Callable[[Any, Any], Any], other: "Size | int") -> "Size":
        left, right = self.argument, other.argument if isinstance(other, Size) else other
        if isinstance(left, int) and isinstance(right, int):
            return Size(op(left, right), self.before)
        return Size(nodes.insert(self.before, op, left, right), self.before)


def shape_of(tensor: fx.Node, before: fx.Node) -> list[Size]:
    def argument(dim: int, size: object) -> object:
        is_static = isinstance(size, int)
        return size if is_static else nodes.insert(before, aten.sym_size.int, tensor, dim)

    return [Size(argument(*each), before) for each in enumerate(nodes.value(tensor).shape)]


def elements(shape: Sequence[Size], before: fx.Node) -> Size:
    return functools.reduce(operator.mul, shape or [Size(1, before)])
