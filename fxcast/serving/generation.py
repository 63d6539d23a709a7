"""Has `generate` run compiled graphs. Any other call of the model stays in eager."""

import contextvars
import logging
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

from fxcast.passes.graph.autocast_state import ThreadState
from fxcast.serving import compat
from fxcast.serving.arguments import Arguments
from fxcast.serving.call import Call
from fxcast.serving.graph import Graph, compile_step
from fxcast.serving.shelf import Shelf
from fxcast.serving.state import State, Transparent, UntraceableError

MOST_GRAPHS = 8
"""For one kind of call. A model that fixes a size would else compile without end."""

_log = logging.getLogger("fxcast.serving")


class _Request:
    """What one call of `generate` has found out about the model."""

    def __init__(self) -> None:
        self.states: dict[Forward, State | str] = {}
        self.weights: dict[int, list[Tensor]] = {}


_request = contextvars.ContextVar[_Request | None]("request", default=None)


def install(model: Any, options: Mapping[str, Any]) -> None:
    modules = [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]
    for module in modules:
        module.forward = Forward(module, options, model.main_input_name == "input_ids")
    model.generate = Generate(model.generate)


class _Method(Transparent):
    def __init__(self, inner: Any) -> None:
        self.inner = inner.inner if isinstance(inner, Transparent) else inner

    @property
    def __wrapped__(self) -> Any:
        """transformers reads the signature."""
        return self.inner


class Generate(_Method):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _within(_Request(), self.inner, *args, **kwargs)


def _within(request: _Request | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer = _request.set(request)
    try:
        return function(*args, **kwargs)
    finally:
        _request.reset(outer)


class Forward(_Method):
    def __init__(self, module: nn.Module, options: Mapping[str, Any], reads_text: bool) -> None:
        super().__init__(module.forward)
        self._module, self._options = module, options
        self._arguments = Arguments(module, reads_text)
        self._graphs: dict[object, list[Graph]] = defaultdict(list)
        self._declined: dict[object, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_graphs": defaultdict(list), "_declined": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (request := _request.get()) is None or torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        key = None
        try:
            state = self._state(request)
            call = Call(self._arguments.of(args, kwargs))
            precision = ThreadState.current().precision
            key = state.digest, call.signature, precision, torch.get_num_threads()
            graph = self._find(key, call) or self._add(key, state, call)
        except UntraceableError as error:
            why = str(error)
        else:
            if id(graph) not in request.weights:
                request.weights[id(graph)] = [state.parts[at] for at in graph.parts]
            return graph.run(request.weights[id(graph)], call)
        # Bad input raises here, with transformers' own message, and is not held against the model.
        result = self.inner(*args, **kwargs)
        self._declined[key] = why
        name = type(self._module).__name__
        warnings.warn(f"fxcast: this {name} runs in eager, which is slow: {why}", stacklevel=1)
        return result

    def _state(self, request: _Request) -> State:
        if self not in request.states:
            try:
                request.states[self] = State(self._module)
            except UntraceableError as error:
                request.states[self] = str(error)
        if isinstance(state := request.states[self], str):
            raise UntraceableError(state)
        return state

    def _find(self, key: object, call: Call) -> Graph | None:
        return next((one for one in self._graphs.get(key, ()) if one.fits(call)), None)

    def _add(self, key: object, state: State, call: Call) -> Graph:
        if key in self._declined:
            raise UntraceableError(self._declined[key])
        with compat.compile_lock:
            if found := self._find(key, call):  # by another thread
                return found
            if len(self._graphs[key]) >= MOST_GRAPHS:
                raise UntraceableError(f"its code has needed {MOST_GRAPHS} graphs for other sizes")
            shelf = Shelf(key, self._options)
            graph = shelf.find(call) or self._compile(state, call, shelf)
            self._graphs[key].append(graph)
            return graph

    def _compile(self, state: State, call: Call, shelf: Shelf) -> Graph:
        name, start = type(self._module).__name__, time.perf_counter()
        with Console(stderr=True).status(f"Compiling a step of {name}, once for this machine"):
            # In the trace, an encoder that this model calls is only a part of it.
            graph: Graph = _within(None, compile_step, state, call, self._options)
        shelf.put(graph)
        seconds = time.perf_counter() - start
        _log.info("compiled a step of %s in %.0f s, for %s", name, seconds, graph.guards)
        return graph
