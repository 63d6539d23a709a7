"""All that a trace of a module depends on besides its arguments.

It is read once for each request. Dynamo's guards would read it for each token.
"""

import copy
import enum
import functools
import hashlib
import inspect
import numbers
import os
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxcast.passes.compat import is_plain
from fxcast.passes.weights.coded import Coded
from fxcast.passes.weights.shrunk import ShrunkWeight
from fxcast.serving import compat

_PLAIN = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType
_LIBRARIES = (
    "torch",
    "transformers",
    "peft",
    "kernels",
    "huggingface_hub",
    "builtins",
    "abc",
    "typing",
)

# The first collects what a call asks to have returned, and the second serves checkpointing.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")

# What transformers and PEFT note on a model, and no forward pass reads.
_NOTES = frozenset(
    {
        *("generation_config", "name_or_path", "_name_or_path", "_commit_hash", "architectures"),
        *("transformers_version", "prepare_inputs_for_generation", "_is_hf_initialized"),
        "peft_config",
        *("_weight_conversions", "_previous_max_cache_length", "_output_capturing_hooks_installed"),
    }
)  # fmt: skip


class UntraceableError(Exception):
    """Its message says why a step must run in eager."""


class Transparent:
    """Stands in for a method of a module, and changes no result."""

    inner: Any


class State:
    def __init__(self, module: nn.Module) -> None:
        if compat.has_global_hooks():
            raise UntraceableError("a forward hook is registered for all modules")
        self._root, self._facts = module, list[object]()
        self._seen: dict[int, int] = {}
        self._kinds: dict[type, None] = {}
        self._tensors: list[Tensor] = []
        self._notes: dict[int, Any] = {}
        self._visit(module)
        self._visit_own_classes()
        self._facts += map(_code_of, self._kinds)
        self._facts += map(_functions_in, dict.fromkeys(one.__module__ for one in self._kinds))
        self.digest = hashlib.sha256(repr(self._facts).encode()).hexdigest()
        self.parts = [part for one in self._tensors for part in _parts(one)]
        """The plain tensors that hold its weights and buffers."""

    def twin(self, parts: Iterable[Tensor]) -> nn.Module:
        """A copy of the module that has other `parts`. Threads may go on using the original."""
        given = iter(parts)
        memo: dict[int, Any] = {id(one): _rebuilt(one, given) for one in self._tensors}
        return copy.deepcopy(self._root, self._notes | memo)

    def _visit(self, one: Any) -> None:
        kind, facts = type(one), self._facts
        if kind in _PLAIN or isinstance(one, enum.Enum):
            facts.append(one)
        elif isinstance(one, Mapping):
            self._visit_items(one.items())
        elif kind in (list, tuple):
            self._visit_items(enumerate(one))
        elif kind in (set, frozenset):
            facts.append(sorted(map(repr, one)))
        elif isinstance(one, property | staticmethod | classmethod):
            self._visit(one.fget if isinstance(one, property) else one.__func__)
        elif isinstance(one, type | types.ModuleType):
            facts.append(one.__name__)
        elif id(one) in self._seen:
            facts.append(self._seen[id(one)])
        elif isinstance(one, (*_FUNCTIONS, types.MethodType)):
            self._visit_function(getattr(one, "__func__", one))
        elif isinstance(one, functools.partial):
            self._visit((one.func, one.args, one.keywords))
        else:
            self._seen[id(one)] = len(self._seen)
            self._visit_object(one)

    def _visit_function(self, function: Any) -> None:
        """The user's own may read values that change from request to request."""
        self._facts.append(_place_of(function))
        if isinstance(function, types.FunctionType) and _is_users(function):
            self._seen[id(function)] = len(self._seen)
            known = inspect.getclosurevars(function)
            plain = {name: one for name, one in known.globals.items() if type(one) in _PLAIN}
            self._visit((known.nonlocals, plain, function.__defaults__, function.__kwdefaults__))

    def _visit_own_classes(self) -> None:
        bases = dict.fromkeys(base for kind in self._kinds for base in kind.__mro__)
        for base in filter(_is_users, bases):
            named = vars(base).items()
            self._visit_items(pair for pair in named if not pair[0].startswith(("__", "_abc")))

    def _visit_items(self, items: Iterable[tuple[Any, Any]]) -> None:
        for name, one in items:
            self._facts.append(name)
            self._visit(one)
        self._facts.append(...)

    def _visit_object(self, one: Any) -> None:
        if isinstance(one, Tensor):
            self._tensors.append(one)
            self._facts.append(getattr(one, "shown", None))
            self._facts += [(x.dtype, x.device, x.shape, x.stride()) for x in _parts(one)]
            return
        self._facts.append(type(one).__qualname__)
        self._kinds[type(one)] = None
        if isinstance(one, nn.Module):
            self._check_calls(one)
        if isinstance(one, np.ndarray | np.generic):
            self._facts.append((one.dtype, one.shape, hashlib.sha256(one.tobytes()).digest()))
        elif not hasattr(one, "__dict__") or isinstance(one, numbers.Number | str):
            self._facts.append(repr(one))
        for name, field in getattr(one, "__dict__", {}).items():
            if name in _NOTES:
                self._notes[id(field)] = field
            elif not (name in compat.MODULE_FIELDS or isinstance(field, Transparent)):
                self._facts.append(name)
                self._visit(field)

    def _check_calls(self, module: nn.Module) -> None:
        """A graph would run Python code once, and never again."""
        forward = vars(module).get("forward")
        forward = forward.inner if isinstance(forward, Transparent) else forward
        if forward and getattr(forward, "__func__", None) is not type(module).forward:
            raise UntraceableError(f"the `forward` of a {type(module).__name__} was replaced")
        for hook in [] if module is self._root else compat.hooks_of(module):
            name = getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__)
            if name not in _HARMLESS_HOOKS:
                raise UntraceableError(f"a module has the forward hook `{name}`")


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _parts(tensor: Tensor) -> list[Tensor]:
    if isinstance(tensor, ShrunkWeight):
        return [one for one in tensor.coded if one is not None]
    if not is_plain(tensor):
        raise UntraceableError(f"a weight is sparse, or a {type(tensor).__name__}")
    return [tensor]


def _rebuilt(tensor: Tensor, parts: Any) -> Tensor:
    if not isinstance(tensor, ShrunkWeight):
        return next(parts)  # type: ignore[no-any-return]
    each: list[Any] = [one if one is None else next(parts) for one in tensor.coded]
    return ShrunkWeight(Coded(*each), tensor.shown)


def _code_of(kind: type) -> object:
    bases = (one for one in kind.__mro__ if one not in (nn.Module, object))
    return [(one.__qualname__, _functions_of(one)) for one in bases]


def _functions_in(module: str) -> object:
    """Libraries such as Liger replace a model's functions in their module."""
    return _functions_of(sys.modules.get(module, object))


def _functions_of(home: object) -> object:
    named = vars(home).items()
    return [(name, _place_of(one)) for name, one in named if isinstance(one, types.FunctionType)]


def _place_of(function: Any) -> object:
    """Code that no file holds, such as a notebook's, is known only to this process."""
    if (code := getattr(function, "__code__", None)) is None:
        return function.__qualname__
    stamp = _stamp_of(code.co_filename) or not _is_users(function) or (_THIS_PROCESS, hash(code))
    return code.co_filename, code.co_firstlineno, stamp


_THIS_PROCESS = os.urandom(16)


@functools.cache
def _stamp_of(path: str) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
