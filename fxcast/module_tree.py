"""Finds the model that a module belongs to. Modules do not know their parents."""

import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor, fx, nn

_T = TypeVar("_T")

# The steps that torch's wrappers add to a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def instances_of(kind: type[_T]) -> list[_T]:
    # `isinstance` would wake lazy proxies.
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def all_modules() -> list[nn.Module]:
    # An unfinished module has no children yet.
    return [one for one in instances_of(nn.Module) if "_modules" in vars(one)]


def with_owners(module: nn.Module) -> Iterator[nn.Module]:
    """`module`, the modules that hold it, those that hold them, and so on."""
    parents = defaultdict(list)
    for one in all_modules():
        for child in one.children() if not isinstance(one, fx.GraphModule) else ():
            parents[id(child)].append(one)
    found, seen = [module], {id(module)}
    for one in found:
        yield one
        new = [parent for parent in parents[id(one)] if id(parent) not in seen]
        seen.update(map(id, new))
        found += new


def unwrapped(name: str) -> str:
    return ".".join(step for step in name.split(".") if step and step not in _WRAPPERS)


def models() -> list[nn.Module]:
    """The modules that no other one holds."""
    modules = [one for one in all_modules() if not isinstance(one, fx.GraphModule)]
    held = {id(child) for one in modules for child in one.children()}
    return [one for one in modules if id(one) not in held]


def model_finder() -> Callable[[Tensor], list[nn.Module]]:
    """Gives the models that hold a parameter. It searches for them once, and only if asked."""
    owned = functools.cache(lambda: [(one, set(map(id, one.parameters()))) for one in models()])
    return lambda parameter: [model for model, ids in owned() if id(parameter) in ids]


def parameter_names() -> dict[int, str]:
    """The name of every parameter in the outermost module that holds it, by `id`."""
    return {id(one): unwrapped(name) for root in models() for name, one in root.named_parameters()}
