"""The keys and values of earlier tokens, with room for a graph to add more in place.

transformers' dynamic cache copies them all for each token, and its static one has attention read
the unused part too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from fxcast.serving import compat
from fxcast.serving.state import UntraceableError

_LEAST_ROOM = 128


def _part(at: int) -> Any:
    def read(layer: "Layer") -> Tensor | None:
        room = layer.rooms[at]
        return None if room is None else room.narrow(2, 0, layer.lengths[at])

    def write(layer: "Layer", new: Tensor | None) -> None:
        layer.rooms[at], layer.layout = new, None
        layer.lengths[at] = 0 if new is None else new.shape[2]

    return property(read, write)


class Layer(DynamicLayer):  # type: ignore[no-untyped-call]
    """To transformers it is a dynamic layer like any other."""

    keys, values = _part(0), _part(1)

    def __init__(self) -> None:
        self.rooms: list[Any] = [None, None]
        self.lengths: list[Any] = [0, 0]
        self.layout: object = None
        """What a graph must know of its rooms. None if they are another's, and must not change."""
        super().__init__()  # type: ignore[no-untyped-call]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        self.keys, self.values = key_states[:, :, :0], value_states[:, :, :0]

    def fill(self, keys: Tensor, values: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self.keys, self.values = keys, values

    def move(self, capacity: int, which: Tensor | None = None) -> None:
        """To new rooms, with only the sequences `which`."""
        for at, old in enumerate((self.keys, self.values)):
            count = len(old if which is None else which)
            self.rooms[at] = old.new_empty((count, old.shape[1], capacity, old.shape[3]))
            new = self.rooms[at][:, :, : old.shape[2]]
            new.copy_(old) if which is None else torch.index_select(old, 0, which, out=new)
        self.layout = str([(one.dtype, one.device, one.shape[1::2]) for one in self.rooms])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.layout:
            self.move(self.rooms[0].shape[2], beam_idx.to(self.device))
        else:
            super().reorder_cache(beam_idx)  # type: ignore[arg-type]


class _TracedLayer(Layer):  # type: ignore[no-untyped-call]
    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self.fill(key_states, value_states)
            return key_states, value_states
        start, count = self.lengths[0], key_states.shape[2]
        compat.assume(start + count < self.rooms[0].shape[2])
        places = torch.arange(count, device=self.device) + start
        for room, new in zip(self.rooms, (key_states, value_states), strict=True):
            room.index_copy_(2, places, new)
        self.lengths = [start + count] * 2
        return self.keys, self.values


class Described(NamedTuple):
    """A cache in a call's signature. Each of its parts has a layout or None for each layer."""

    parts: tuple[tuple[object, ...], ...]
    is_updated: tuple[tuple[int, bool], ...]
    grows_layers: bool


def _parts(cache: Cache) -> list[Cache]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def describe(cache: Cache, tokens: int, tensors: list[Tensor], sizes: list[int]) -> Described:
    """Makes room for `tokens` more. Adds the rooms, and each part's batch, capacity and length."""
    parts = []
    for part, more in zip(_parts(cache), (tokens, 0), strict=False):
        layers = _adopted(part)
        if filled := [one for one in layers if one.lengths[0]]:
            sizes += _make_room(filled, more)
            tensors += [room for one in filled for room in one.rooms]
        parts.append(tuple(one.layout for one in layers))
    grows_layers = _parts(cache)[0].layer_class_to_replicate is not None
    return Described(tuple(parts), tuple(getattr(cache, "is_updated", {}).items()), grows_layers)


def _adopted(cache: Any) -> list[Layer]:
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloading cache" if type(cache) is DynamicCache else f"a {type(cache).__name__}"
        raise UntraceableError(f"it was given {kind}; leave the choice of cache to `serve`")
    if any(type(one) is not Layer for one in cache.layers):
        cache.layers = list(map(_as_ours, cache.layers))
    return cache.layers  # type: ignore[return-value]


def _as_ours(old: Any) -> Layer:
    """A sliding window's layer then keeps all keys, and its mask alone hides the old ones."""
    if type(old) not in (Layer, DynamicLayer, DynamicSlidingWindowLayer):
        raise UntraceableError(f"its cache has a {type(old).__name__}")
    new = Layer()
    if length := old.get_seq_length():
        if old.keys.shape[2] != length:
            raise UntraceableError("it was given a cache whose sliding window has dropped keys")
        new.fill(old.keys, old.values)
    return new


def _make_room(layers: list[Layer], more: int) -> list[int]:
    (batch, _, capacity, _), length = layers[0].rooms[0].shape, layers[0].lengths[0]
    if any(one.lengths != [length, length] for one in layers):
        raise UntraceableError("the layers of its cache have different lengths")
    if length + more >= capacity or not all(one.layout for one in layers):
        capacity = length + more + (max(length // 4, _LEAST_ROOM) if more else 1)
        for one in layers:
            one.move(capacity)
    return [batch, capacity, length]


def room_shapes(described: Described, rooms: Any, sizes: Any) -> list[tuple[Any, ...]]:
    """The shapes of the next `rooms`, in terms of the next `sizes`. Both are iterators."""
    shapes = []
    for layouts in described.parts:
        if count := 2 * sum(map(bool, layouts)):
            batch, capacity, length = next(sizes), next(sizes), next(sizes)
            compat.assume(length < capacity)
            each = [next(rooms).shape for _ in range(count)]
            shapes += [(batch, heads, capacity, depth) for _, heads, _, depth in each]
    return shapes


def rebuilt(described: Described, rooms: Any, sizes: Any) -> Cache:
    """The cache that a model is traced with."""
    parts: list[Cache] = []
    for layouts in described.parts:
        part: Any = DynamicCache()
        part.layers = [_TracedLayer() for _ in layouts]
        part.layer_class_to_replicate = _TracedLayer if described.grows_layers else None
        *_, length = [next(sizes) for _ in range(3)] if any(layouts) else [0]
        for layer, layout in zip(part.layers, layouts, strict=True):
            if layout:
                layer.fill(next(rooms), next(rooms))
                layer.lengths, layer.layout = [length] * 2, layout
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    cache = EncoderDecoderCache(*parts)
    cache.is_updated = dict(described.is_updated)
    return cache


class Change(NamedTuple):
    """What a step does to a cache, besides writing to its rooms."""

    filled: tuple[tuple[bool, ...], ...]
    """For each layer, whether it was empty, and the graph returns its keys and values."""
    is_updated: tuple[tuple[int, bool], ...]


def change_of(cache: Cache, before: Any, tokens: Any, results: list[Tensor]) -> Change:
    """Of a traced cache, whose `lengths_of` were `before`."""
    filled = []
    for part, lengths, more in zip(_parts(cache), before, (tokens, 0), strict=False):
        layers: list[Any] = part.layers
        for at, length in lengths.items():
            if not (
                layers[at].layout and statically_known_true(layers[at].lengths[0] == length + more)
            ):
                raise UntraceableError("it does more to its cache than to add each token")
        filled.append(tuple(one.is_initialized and not one.layout for one in layers))
        results += [x for one in layers if one.is_initialized and not one.layout for x in one.rooms]
    return Change(tuple(filled), tuple(getattr(cache, "is_updated", {}).items()))


def lengths_of(cache: Cache) -> list[dict[int, Any]]:
    parts: list[Any] = _parts(cache)
    return [{at: x.lengths[0] for at, x in enumerate(one.layers) if x.layout} for one in parts]


def apply(change: Change, cache: Any, tokens: int, results: Any) -> None:
    """`results` is an iterator."""
    for part, filled, more in zip(_parts(cache), change.filled, (tokens, 0), strict=False):
        layers: list[Any] = part.layers
        layers += [Layer() for _ in filled[len(layers) :]]
        for layer, is_filled in zip(layers, filled, strict=True):
            if is_filled:
                layer.fill(next(results), next(results))
            elif layer.layout:
                layer.lengths = [layer.lengths[0] + more] * 2
    if change.is_updated:
        cache.is_updated.update(change.is_updated)
