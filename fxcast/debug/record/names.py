"""Gives the calls of a recorded graph the names that `named_modules` and "precision" use.

Dynamo names a module by the way that it was reached, such as through PEFT's wrappers or a closure.
"""

import functools

from torch import fx, nn

from fxcast import compat
from fxcast.module_tree import models, unwrapped
from fxcast.passes.graph.origin import mark, origin_of
from fxcast.passes.graph.subgraphs import calls_in


def name_modules(graph: fx.Graph) -> None:
    """A module that the traced frame's own holds is named from that one, which may be a block."""
    if not (calls := [one for one in calls_in(graph) if compat.module_ids(one)]):
        return
    own = compat.frame_module()
    near = _names_in([own] if own is not None else [])
    far = functools.cache(lambda: _names_in(models()))
    for call in calls:
        ids = compat.module_ids(call)
        known = [near[one] for one in ids if one in near] or [
            far()[one] for one in ids if far().get(one)
        ]
        mark(call, origin_of(call)._replace(module=known[-1] if known else ""))


def _names_in(roots: list[nn.Module]) -> dict[int, str]:
    return {id(one): unwrapped(name) for root in roots for name, one in root.named_modules()}
