"""The one store for copies of weights. A copy lives no longer than its weights do."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxcast.passes import compat


@dataclass(eq=False)
class Copy:
    storages: set[int]
    """Those of its weights, by `id`: `swap_tensors` refuses a tensor that has a weak reference."""
    tensors: list[Tensor] = field(default_factory=list)
    stamp: Hashable = None
    """What the weights were like when it was made."""
    was_reused: bool = False


class _Store:
    def __init__(self) -> None:
        # Reentrant, since a weight may be collected at any moment.
        self.lock = threading.RLock()
        self.suppliers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._copies: dict[Hashable, Copy] = {}
        self._keys: dict[int, set[Hashable]] = {}

    def copy_of(self, weights: Sequence[Tensor], kind: Hashable) -> Copy:
        """It is empty at first. The caller fills it, and compares its stamp."""
        key = kind, *map(_identity, weights)
        if copy := self._copies.get(key):
            return copy
        storages = list(map(Tensor.untyped_storage, weights))
        with self.lock:
            for storage in storages:
                if id(storage) not in self._keys:
                    self._keys[id(storage)] = set()
                    weakref.finalize(storage, self._drop, id(storage))
                self._keys[id(storage)].add(key)
            return self._copies.setdefault(key, Copy(set(map(id, storages))))

    def outdate(self, weights: Sequence[Tensor]) -> None:
        """Have the next call make the copies of these weights anew."""
        with self.lock:
            if all(map(compat.is_plain, weights)):
                storages = [id(one.untyped_storage()) for one in weights]
            else:  # such as FSDP2's shards, whose whole weights only FSDP2 knows
                storages = list(self._keys)
            for key in [key for storage in storages for key in self._keys.get(storage, ())]:
                if copy := self._copies.get(key):
                    copy.stamp = None
            self.unbind()

    def unbind(self) -> None:
        for supplier in list(self.suppliers):
            supplier.bound.clear()

    def _drop(self, storage: int) -> None:
        with self.lock:
            for key in self._keys.pop(storage):
                copy = self._copies.pop(key)
                copy.tensors = []
                for other in copy.storages - {storage}:
                    self._keys[other].remove(key)
            self.unbind()


def _identity(weight: Tensor) -> Hashable:
    layout = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    return id(weight.untyped_storage()), layout


STORE = _Store()
