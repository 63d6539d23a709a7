"""A step's arguments or results, taken apart into tensors, sizes, and a signature for the rest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import Cache

from fxcast.serving import cache as caches
from fxcast.serving.state import UntraceableError

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


class _Tensor(NamedTuple):
    dtype: Any
    device: Any
    rank: int


class _Nest(NamedTuple):
    kind: type
    names: tuple[str, ...] | None
    parts: tuple[Any, ...]


class _TheCache(NamedTuple):
    """Among the results, the cache that the call was given."""

    is_given: bool = True


def tokens_of(arguments: Mapping[str, Any]) -> Tensor | None:
    """Those that the step adds to its cache."""
    return next((arguments[name] for name in _TOKENS if arguments.get(name) is not None), None)


class Call:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.sizes: list[int] = []
        self.batches: list[int] = []
        """Which of its sizes count sequences."""
        self.pasts: list[int] = []
        """Which are the length of a cache."""
        self.cache: Cache | None = None
        self.tokens = 0 if (ids := tokens_of(arguments)) is None else ids.shape[1]
        self.signature = _nested(arguments, self._described)

    def _described(self, one: Any) -> Any:
        if isinstance(one, Tensor) and one.numel():
            self.tensors.append(one.contiguous())
            self.batches += [len(self.sizes)] if one.dim() > 1 else []
            self.sizes += one.shape
            return _Tensor(one.dtype, one.device, one.dim())
        if isinstance(one, Cache) and self.cache is None:
            self.cache, first = one, len(self.sizes)
            described = caches.describe(one, self.tokens, self.tensors, self.sizes)
            self.batches += range(first, len(self.sizes), 3)
            self.pasts += range(first + 2, len(self.sizes), 3)
            return described
        return _constant(one, "was given")

    def shapes(self, sizes: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Those of its tensors, in terms of stand-ins for its sizes."""
        tensors, given, shapes = iter(self.tensors), iter(sizes), []

        def add(one: Any) -> None:
            if isinstance(one, _Tensor):
                shapes.append(tuple(next(given) for _ in next(tensors).shape))
            elif isinstance(one, caches.Described):
                shapes.extend(caches.room_shapes(one, tensors, given))

        _unnested(self.signature, add, builds=False)
        return shapes

    def rebuilt(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> dict[str, Any]:
        """Its arguments, with stand-ins for its tensors and sizes."""
        each, given = iter(tensors), iter(sizes)

        def build(one: Any) -> Any:
            if isinstance(one, _Tensor):
                for _ in range(one.rank):
                    next(given)
                return next(each)
            if isinstance(one, caches.Described):
                return caches.rebuilt(one, each, given)
            return one

        return _unnested(self.signature, build)  # type: ignore[no-any-return]


def describe_result(result: Any, cache: Cache | None, tensors: list[Tensor]) -> Any:
    def described(one: Any) -> Any:
        if isinstance(one, Tensor):
            tensors.append(one)
            return _Tensor(one.dtype, one.device, one.dim())
        return _TheCache() if one is cache is not None else _constant(one, "returns")

    return _nested(result, described)


def rebuild_result(signature: Any, cache: Cache | None, tensors: Iterator[Tensor]) -> Any:
    def build(one: Any) -> Any:
        return next(tensors) if type(one) is _Tensor else cache if type(one) is _TheCache else one

    return _unnested(signature, build)


def _constant(one: Any, verb: str) -> Any:
    if one is None or isinstance(one, int | float | str):
        return one
    kind = "an empty tensor" if isinstance(one, Tensor) else f"a {type(one).__name__}"
    raise UntraceableError(f"it {verb} {kind}")


def _nested(one: Any, leaf: Any) -> Any:
    if isinstance(one, dict):
        return _Nest(type(one), tuple(one), tuple(_nested(part, leaf) for part in one.values()))
    if type(one) in (list, tuple):
        return _Nest(type(one), None, tuple(_nested(part, leaf) for part in one))
    return leaf(one)


def _unnested(one: Any, leaf: Any, builds: bool = True) -> Any:
    if not isinstance(one, _Nest):
        return leaf(one)
    parts = [_unnested(part, leaf, builds) for part in one.parts]
    if not builds:
        return None
    return (
        one.kind(parts)
        if one.names is None
        else one.kind(**dict(zip(one.names, parts, strict=True)))
    )
