"""Reads and adds the calls of Dynamo's graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxcast.passes import compat
from fxcast.passes.graph.nodes import example
from fxcast.passes.graph.origin import mark, origin_of

Target = str | Callable[..., Any]
"""The name of a method, or a function."""

_AT = (operator.matmul, torch.matmul, torch.mm, "matmul", "mm")


def linear_operands(call: fx.Node) -> tuple[Any, Any, Any] | None:
    """Its rows, matrix and bias. Only `linear` takes the matrix with a row for each output."""
    if call.target is F.linear:
        named = dict(zip(("input", "weight", "bias"), call.args, strict=False)) | dict(call.kwargs)
        return named.get("input"), named.get("weight"), named.get("bias")
    if call.target in (torch.addmm, "addmm") and len(call.args) == 3 and not call.kwargs:
        return call.args[1], call.args[2], call.args[0]
    if call.target in _AT and len(call.args) == 2 and not call.kwargs:
        return call.args[0], call.args[1], None
    return None


def add_call(call: fx.Node, target: Target, *args: Any, **kwargs: Any) -> fx.Node:
    """One that does a part of what `call` did, just before it. It gives the fake of no autocast."""
    node = _inserted(call, target, args, kwargs)
    (first, *rest), named = fx.map_arg((args, kwargs), example)
    with compat.faking_with(first):
        function = getattr(type(first), target) if isinstance(target, str) else target
        node.meta["example_value"] = function(first, *rest, **named)
    return node


def replace_call(call: fx.Node, target: Target, *args: Any, **kwargs: Any) -> fx.Node:
    """With one that gives a value like that of `call`."""
    node = _inserted(call, target, args, kwargs)
    call.replace_all_uses_with(node)
    call.graph.erase_node(call)
    return node


def _inserted(call: fx.Node, target: Target, args: Any, kwargs: Any) -> fx.Node:
    kind = "call_method" if isinstance(target, str) else "call_function"
    with call.graph.inserting_before(call):
        node = call.graph.create_node(kind, target, args, kwargs)
    node.meta.update(call.meta)
    mark(node, origin_of(call)._replace(codes="", may_cast=False))
    return node
