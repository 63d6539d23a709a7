"""Finds the model that a module belongs to. Modules do not know their parents."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

from torch import fx, nn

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


def parameter_names() -> dict[int, str]:
    """The name of every parameter in the outermost module that holds it, by `id`."""
    modules = [one for one in all_modules() if not isinstance(one, fx.GraphModule)]
    held = {id(child) for one in modules for child in one.children()}
    roots = (one for one in modules if id(one) not in held)
    return {id(one): unwrapped(name) for root in roots for name, one in root.named_parameters()}
