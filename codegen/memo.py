"""Remembers what was worked out for some tensors, for the next tensors that are like them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from fxcast.codegen.compat import likeness_check

Result = TypeVar("Result")

_MOST_KEYS = 1024
_MOST_PER_KEY = 8


class Memo(Generic[Result]):
    """Checking tensors one attribute at a time in Python costs more than a small kernel does.

    Tensors are alike if they differ only in their data. No tensor is kept alive.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[tuple[Callable[..., bool], Result]]] = {}

    def get(self, key: Hashable, tensors: Sequence[Tensor]) -> Result | None:
        for alike, result in self._entries.get((key, len(tensors)), ()):
            if alike(*tensors):
                return result
        return None

    def put(self, key: Hashable, tensors: Sequence[Tensor], result: Result) -> None:
        if len(self._entries) >= _MOST_KEYS:
            self._entries.clear()
        older = self._entries.get((key, len(tensors)), [])[: _MOST_PER_KEY - 1]
        self._entries[key, len(tensors)] = [(likeness_check(tensors), result), *older]
