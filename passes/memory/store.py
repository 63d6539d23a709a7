"""Keeps copies of weights for as long as the weights live, and hands them to compiled graphs.

One copy serves all graphs and threads. It is made anew, in place, when a weight has changed. A call
finds that out from each weight's address, its version counter, and its first and last bytes. Those
catch the dense writes that pass the counter by, such as `weight.data += delta` in a LoRA merge.
"""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxcast.passes import compat
from fxcast.passes.memory.forms import Form
from fxcast.passes.memory.weights import Weight

SAMPLED_BYTES = 128
"""At each end of a weight."""


@dataclass(frozen=True)
class Request:
    """A copy that a graph takes, as further inputs."""

    form: Form
    parts: tuple[Weight | None, ...]

    def sources(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [inputs[part.position] for part in self.parts if part]

    def make(self, inputs: Sequence[Any]) -> list[Tensor]:
        # Ordinary tensors, since a later call outside `inference_mode` may have to update them.
        with torch.inference_mode(False), torch.no_grad(), compat.without_autocast():
            parts = [one.of(inputs[one.position]) if one else None for one in self.parts]
            return self.form.make(parts)


class _Stamp:
    """What is known of some weights' values. It holds no weight alive."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.addresses = _addresses(weights)
        self._counted = [at for at, one in enumerate(weights) if not one.is_inference()]
        self._versions = self._versions_of(weights)
        windows: dict[torch.device, list[Tensor]] = defaultdict(list)
        for weight in weights:
            windows[weight.device] += _windows(weight)
        self._samples = [(each, torch.cat(each)) for each in windows.values()]

    def holds(self, weights: Sequence[Tensor]) -> bool:
        """`weights` must lie at `addresses`, or the samples would be read from freed memory."""
        return self._versions == self._versions_of(weights) and all(
            # Comparing waits for the GPU, which is not allowed while the caller captures a graph.
            (seen.is_cuda and torch.cuda.is_current_stream_capturing())
            or torch.equal(torch.cat(windows), seen)
            for windows, seen in self._samples
        )

    def _versions_of(self, weights: Sequence[Tensor]) -> list[int]:
        return list(map(compat.version, map(weights.__getitem__, self._counted)))


def _addresses(weights: Iterable[Tensor]) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, weights))


def _windows(weight: Tensor) -> list[Tensor]:
    pairs = zip(weight.shape, weight.stride(), strict=True)
    extent = (1 + sum((size - 1) * stride for size, stride in pairs)) * weight.itemsize
    whole = compat.borrowed_bytes(weight.data_ptr(), extent, weight.device)
    return [whole[:SAMPLED_BYTES], whole[-SAMPLED_BYTES:]]


@dataclass
class _Copy:
    tensors: list[Tensor]
    stamp: _Stamp | None
    """None once a weight is known to have changed."""


class _Store:
    def __init__(self) -> None:
        # Reentrant, since a weight may be collected at any moment.
        self.lock = threading.RLock()
        self.suppliers: weakref.WeakSet[Supplier] = weakref.WeakSet()
        self._copies: dict[Hashable, _Copy] = {}
        # By the `id` of a storage: `swap_tensors` refuses a tensor that has a weak reference.
        self._keys: dict[int, set[Hashable]] = {}
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def copy_for(self, request: Request, inputs: Sequence[Any]) -> list[Tensor]:
        sources = request.sources(inputs)
        steps = tuple(part and part.steps for part in request.parts)
        key = request.form, steps, tuple(map(_identity, sources))
        copy = self._copies.get(key)
        if (
            copy
            and copy.stamp
            and copy.stamp.addresses == _addresses(sources)
            and copy.stamp.holds(sources)
        ):
            return copy.tensors
        stamp, made = _Stamp(sources), request.make(inputs)
        if copy:
            # In place, since a CUDA graph holds the addresses.
            for kept, new in zip(copy.tensors, made, strict=True):
                kept.copy_(new)
            copy.stamp = stamp
            self._unbind()
            return copy.tensors
        self._copies[key] = _Copy(made, stamp)
        for storage in map(Tensor.untyped_storage, sources):
            if id(storage) not in self._keys:
                self._keys[id(storage)] = set()
                weakref.finalize(storage, self._drop, id(storage))
            self._keys[id(storage)].add(key)
        return made

    def outdate(self, weights: Iterable[Tensor]) -> None:
        with self.lock:
            storages = [id(one.untyped_storage()) for one in weights if compat.is_plain(one)]
            keys = [key for storage in storages for key in self._keys.get(storage, ())]
            for copy in filter(None, map(self._copies.get, keys)):
                copy.stamp = None
            if keys:
                self._unbind()

    def _after_step(self, optimizer: torch.optim.Optimizer, *call: object) -> None:
        # A fused step leaves the version counters as they were.
        self.outdate(one for group in optimizer.param_groups for one in group["params"])

    def _drop(self, storage: int) -> None:
        with self.lock:
            for key in self._keys.pop(storage):
                self._copies.pop(key, None)
            self._unbind()

    def _unbind(self) -> None:
        for supplier in list(self.suppliers):
            supplier.bound.clear()


def _identity(weight: Tensor) -> Hashable:
    layout = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    return id(weight.untyped_storage()), layout


_store = functools.cache(_Store)


def outdate(weights: Iterable[Tensor]) -> None:
    """Have the next call make the copies of these weights anew."""
    _store().outdate(weights)


class Supplier:
    """Calls a compiled graph with its inputs, and then the copies that it has asked for."""

    def __init__(self, compiled: Callable[..., Any], requests: Sequence[Request]) -> None:
        self._compiled, self._requests = compiled, requests
        self._positions = sorted({part.position for one in requests for part in one.parts if part})
        # By the weights' addresses, since blocks that are compiled one by one share a graph.
        self.bound: dict[tuple[int, ...], tuple[_Stamp, list[Tensor]]] = {}
        with _store().lock:
            _store().suppliers.add(self)

    def __call__(self, *inputs: Any) -> Any:
        weights = [inputs[at] for at in self._positions]
        if compat.is_fake(weights[0]):  # DDP runs each part of a graph once, for its strides
            return self._compiled(*inputs, *self._made(inputs, Request.make))
        binding = self.bound.get(_addresses(weights))
        if binding is None or not binding[0].holds(weights):
            with _store().lock:
                binding = _Stamp(weights), self._made(inputs, _store().copy_for)
                self.bound[binding[0].addresses] = binding
        return self._compiled(*inputs, *binding[1])

    def _made(
        self, inputs: Sequence[Any], make: Callable[[Request, Sequence[Any]], list[Tensor]]
    ) -> list[Tensor]:
        return [tensor for request in self._requests for tensor in make(request, inputs)]
