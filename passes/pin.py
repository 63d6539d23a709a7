"""Pin the roundings that the user wrote.

Inside a fused kernel Inductor keeps 16-bit values in fp32 and skips the casts between them. That
is welcome for intermediates, but `x.half().float()` must round, and overflow, as it does in eager.
This pass swaps such a cast for `round_to`, which Inductor fuses as before and cannot skip:

    y = cast(x, fp16)    # user     ->      y = round_to(x, fp16)
    z = cast(y, fp32)                       z = cast(y, fp32)

A mark in `node.meta` would not do: Inductor's cache key covers a graph's code, but not its marks.
"""

import torch
from torch import fx

from fxcast.codegen.formats import is_exact
from fxcast.passes import compat, nodes
from fxcast.passes.compat import aten
from fxcast.passes.decision import Decision, decide
from fxcast.passes.lower import Reason, reason_of, tag

_SKIPPABLE = (torch.float16, torch.bfloat16, torch.float32)


def pin(graph: fx.Graph) -> list[Decision]:
    for copy in [node for node in graph.nodes if _is_converting_copy(node)]:
        _expose_cast(copy)
    decisions = []
    for cast in nodes.casts(graph):
        if cast.target is compat.CONVERT and is_user_rounding(cast):
            decisions.append(decide(cast, "pinned", "the user wrote this rounding"))
            nodes.make_round(cast)
    return decisions


def is_user_rounding(cast: fx.Node) -> bool:
    """Whether `cast` is the user's, can change a value, and is of a kind that Inductor skips."""
    source, target = nodes.dtype_of(nodes.operand(cast)), nodes.dtype_of(cast)
    return reason_of(cast) is Reason.USER and target in _SKIPPABLE and not is_exact(source, target)


def _is_converting_copy(node: fx.Node) -> bool:
    """Whether `node` is what `half_tensor[...] = float_tensor` becomes."""
    return (
        node.target is aten.copy.default
        and nodes.is_float(node)
        and nodes.is_float(node.args[1])
        and nodes.dtype_of(node) != nodes.dtype_of(nodes.operand(node, 1))
    )


def _expose_cast(copy: fx.Node) -> None:
    cast = nodes.insert(copy, compat.CONVERT, copy.args[1], nodes.dtype_of(copy))
    tag(cast, Reason.USER)
    copy.update_arg(1, cast)
