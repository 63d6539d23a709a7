"""Decides how an unmodified program is compiled, whatever its own calls of `torch.compile` say."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxcast.debug import compat
from fxcast.debug.run.training import Training
from fxcast.passes.graph.origin import is_torch

Edit = Callable[[dict[str, Any]], dict[str, Any]]
"""Gives the arguments of `torch.compile`, from the program's."""

Around = Callable[..., Any]
"""Takes a function and then its arguments, and runs it."""


def _directly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Adoption:
    """It changes torch for the rest of the process."""

    def __init__(self, edit: Edit, training: Training, around: Around = _directly) -> None:
        """Each outermost call of a model or a compiled function goes through `around`."""
        self._edit, self._training, self._around = edit, training, around
        self._compile, self._call = torch.compile, nn.Module.__call__
        self._finds_models = self._has_compiled = self._is_searching = self._is_inside = False

    def take_over_compile(self) -> None:
        @functools.wraps(self._compile)
        def compile(model: Any = None, **arguments: Any) -> Any:
            caller = inspect.stack(0)[1].filename
            # torch and optimizers compile for ends of their own, but torch also for Module.compile.
            is_internal = is_torch(caller) and not caller.endswith("module.py")
            if is_internal or self._training.is_in_update:
                return self._compile(model, **arguments)
            if model is None:
                return functools.partial(compile, **arguments)
            self._has_compiled = True
            compiled = self._compile(model, **self._edit(arguments))
            if isinstance(compiled, nn.Module) or not self._finds_models:
                return compiled
            return self._surrounded(compiled)

        torch.compile = compile

    def find_models(self, compiles: bool) -> None:
        """Each outermost module of the first step is one. If the program has compiled nothing,
        and `compiles` says so, it is compiled in place.
        """
        found, self._finds_models = set[nn.Module](), True

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_main = threading.current_thread() is threading.main_thread()
            if module in found or self._training.steps:
                self._search(None)
            elif is_main and next(module.parameters(), None) is not None:
                found.add(module)
                function = compat.call_of(module)
                if compiles and not self._has_compiled:
                    function = self._compile(function, **self._edit({}))
                compat.set_call(module, self._surrounded(function))
            return self._call(module, *args, **kwargs)

        self._search(call)

    def _search(self, call: Callable[..., Any] | None) -> None:
        self._is_searching = call is not None
        nn.Module.__call__ = call or self._call  # type: ignore[method-assign]

    def _surrounded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_inside or self._training.is_in_backward:
                return function(*args, **kwargs)
            # Dynamo must not see the search.
            search = nn.Module.__call__ if self._is_searching else None
            if search:
                self._search(None)
            self._is_inside = True
            try:
                return self._around(function, *args, **kwargs)
            finally:
                self._is_inside = False
                if search:
                    self._search(search)

        return functools.update_wrapper(call, inspect.unwrap(function), updated=())
