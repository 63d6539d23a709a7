"""One compiled step of a model, for all the sizes that its guards allow."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache

from fxcast.backend import compile_graph
from fxcast.passes.autocast.tracing import tracing_like_eager
from fxcast.passes.compat import running_ops, without_autocast
from fxcast.passes.weights.shrunk import INLINED
from fxcast.serving import cache as caches
from fxcast.serving import compat
from fxcast.serving.call import Call, describe_result, rebuild_result, tokens_of
from fxcast.serving.lookups import Lookups
from fxcast.serving.state import State, UntraceableError

_EXAMPLE_BATCH = 3


@dataclass
class Graph:
    guards: str
    parts: list[int]
    """Which of the state's parts it reads."""
    sizes: list[int]
    """Which of the call's sizes it takes. Inductor expects each symbol as an input of its own."""
    result: Any
    change: caches.Change | None
    compiled: Callable[..., Sequence[Tensor]] = field(repr=False)

    def fits(self, call: Call) -> bool:
        return _allow(self.guards, call)

    def run(self, weights: Sequence[Tensor], call: Call) -> Any:
        sizes = [call.sizes[at] for at in self.sizes]
        *results, is_valid = self.compiled(*weights, *call.tensors, *sizes)
        if not is_valid:
            raise IndexError(
                "fxcast: a token or a position lies outside the model's tables; check that the "
                "tokenizer is the model's own, and that the text fits its context"
            )
        tensors = iter(results)
        result = rebuild_result(self.result, call.cache, tensors)
        if self.change:
            caches.apply(self.change, call.cache, call.tokens, tensors)
        return result


def _allow(guards: str, call: Call) -> bool:
    """As in `torch.export`, what holds for two sequences holds for one. Only layouts differ."""
    if compat.satisfies(call.sizes, guards):
        return True
    two = [2 if at in call.batches else one for at, one in enumerate(call.sizes)]
    return all(call.sizes[at] == 1 for at in call.batches) and compat.satisfies(two, guards)


def compile_step(state: State, call: Call, options: Mapping[str, Any]) -> Graph:
    """Raises `UntraceableError` if the model is at fault, and not the compiler."""
    # A trace with one sequence would fix that number, so it is the second choice.
    with contextlib.suppress(UntraceableError):
        return _compiled(state, call, options, _EXAMPLE_BATCH)
    return _compiled(state, call, options, None)


def _compiled(state: State, call: Call, options: Mapping[str, Any], batch: int | None) -> Graph:
    tracer = compat.Tracer()

    def guards() -> str:
        if not _allow(found := tracer.guards(sizes), call):
            raise UntraceableError("its graph does not hold for these sizes")
        return found

    with tracer.active():
        sizes = _symbols(tracer, call, batch)
        shapes = call.shapes(sizes)
        tensors = [tracer.tensor(*pair) for pair in zip(call.tensors, shapes, strict=True)]
        parts = [tracer.tensor(one) for one in state.parts]
        symbols = [*{id(one): at for at, one in enumerate(sizes) if type(one) is not int}.values()]
        others = [*tensors, *(sizes[at] for at in symbols)]
        step = _Step(state, call, sizes)
        try:
            with tracing_like_eager(), _FlatRows():
                module = tracer.trace(step, [*parts, *others], INLINED)
        except UntraceableError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise UntraceableError(f"it cannot be traced ({cause})") from error
        guards()
        read = _drop_unread(module, len(parts))
        with without_autocast():
            inputs = [*(parts[at] for at in read), *others]
            compiled = compile_graph(module, inputs, options=_completed(options, state, call))
        return Graph(guards(), read, symbols, step.result, step.change, compiled)


def _symbols(tracer: compat.Tracer, call: Call, batch: int | None) -> list[Any]:
    """A 1 stays fixed, as in Dynamo, unless it is the batch or a cache's length."""
    actual = max((call.sizes[at] for at in call.batches), default=0)
    shared = {at for at in call.batches if batch and call.sizes[at] == actual}
    symbol = tracer.size(batch) if batch and shared else None
    return [
        symbol if at in shared else tracer.size(one) if one > 1 or at in call.pasts else 1
        for at, one in enumerate(call.sizes)
    ]


class _Step:
    """A forward pass as a function of plain tensors."""

    def __init__(self, state: State, call: Call, sizes: Sequence[Any]) -> None:
        self._state, self._call, self._sizes = state, call, sizes
        self.result: Any = None
        self.change: caches.Change | None = None

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        count = len(self._state.parts)
        model = self._state.twin(inputs[:count])
        before = State(model).digest
        arguments = self._call.rebuilt(inputs[count:], self._sizes)
        cache = next((one for one in arguments.values() if isinstance(one, Cache)), None)
        lengths = None if cache is None else caches.lengths_of(cache)
        tensors: list[Tensor] = []
        lookups = Lookups()
        with running_ops(lookups.run):
            result = type(model).forward(model, **arguments)
        self.result = describe_result(result, cache, tensors)
        if State(model).digest != before:
            raise UntraceableError(
                "it changes its own attributes, which a graph would do only once"
            )
        if cache is not None:
            ids = tokens_of(arguments)
            tokens = 0 if ids is None else ids.shape[1]
            self.change = caches.change_of(cache, lengths, tokens, tensors)
        return *tensors, lookups.all_were_valid(tensors[0].device)


class _FlatRows(TorchFunctionMode):
    """For a slice of the tokens, `linear` would repeat its weight for each sequence."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or args[0].dim() < 3 or args[1].dim() != 2:
            return func(*args, **(kwargs or {}))
        *leading, depth = args[0].shape
        return func(args[0].reshape(-1, depth), *args[1:]).view(*leading, len(args[1]))


def _drop_unread(module: fx.GraphModule, count: int) -> list[int]:
    """Of the first `count` inputs. Gives those that stay."""
    inputs = module.graph.find_nodes(op="placeholder")
    read = [at for at in range(count) if inputs[at].users]
    for at, node in enumerate(inputs):
        node.target = node.name
        if at < count and not node.users:
            module.graph.erase_node(node)
    module.recompile()
    return read


def _completed(options: Mapping[str, Any], state: State, call: Call) -> dict[str, Any]:
    return {
        "cpp_wrapper": all(one.is_cpu for one in state.parts),
        **compat.WRAPPER_BUILD,
        # The inputs are made here, and `Lookups` has checked the indices.
        "size_asserts": False,
        "assert_indirect_indexing": False,
        # Each layer's residual is then written, so that all layers share their kernels.
        "realize_reads_threshold": 1,
        # Inductor would judge by the example's sizes. One token is too little work to share out.
        "cpp.min_chunk_size": 1 << 20 if call.tokens == 1 else 16,
        **options,
        # Python would launch their kernels, and a step's casts are small.
        "disable": [*options.get("disable", ()), "fuse", "group"],
    }
