"""Pin the roundings that the user wrote.

Inside a fused kernel Inductor keeps 16-bit values in fp32 and skips the casts between them. That
is welcome for intermediates, but `x.half().float()` must round, and overflow, as it does in eager.
This pass swaps such a cast for `round_to`, which Inductor fuses as before and cannot skip:

    y = cast(x, fp16)    # user     ->      y = round_to(x, fp16)
    z = cast(y, fp32)                       z = cast(y, fp32)

A narrowing need not look like a cast. Writing into a narrower tensor is one, and so is asking an op
for a narrower result, as in `full(shape, 0.1, dtype=bf16)` or `x.sum(dtype=fp16)`.

A mark in `node.meta` would not do: Inductor's cache key covers a graph's code, but not its marks.
"""

from typing import Any

import torch
from torch import fx

from fxcast.codegen.formats import is_exact
from fxcast.passes import compat
from fxcast.passes.autocast.lower import reason_of, tag
from fxcast.passes.autocast.scalars import round_operand, would_round
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.runtime import ops
from fxcast.passes.verdicts import Reason, Verdict

_SKIPPABLE = (torch.float16, torch.bfloat16, torch.float32)

# The ops that make a tensor of one number, and the position of that number.
_FILLS: dict[object, int] = {aten.full.default: 1, aten.scalar_tensor.default: 0}


def pin(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    for node in list(graph.nodes):
        _expose_converting_write(node)
        _round_fill(node)
    for node in list(graph.nodes):
        _expose_integer_conversion(node)
        if _asks_for_a_narrower_result(node) or (
            node.target is compat.CONVERT and nodes.is_cast(node) and is_user_rounding(node)
        ):
            decisions.append(
                decide(node, Verdict.ADJUSTED, "pinned", "the user wrote this rounding")
            )
            nodes.round_result(node)
        elif gradient := _unrounded_gradient(node):
            why = "it is the gradient of a rounding that the user wrote"
            decisions.append(decide(gradient, Verdict.ADJUSTED, "pinned", why))
            nodes.round_result(gradient)
    return decisions


def is_user_rounding(cast: fx.Node) -> bool:
    """Whether `cast` is the user's, can change a value, and is of a kind that Inductor skips."""
    source, target = nodes.dtype_of(nodes.operand(cast)), nodes.dtype_of(cast)
    return reason_of(cast) is Reason.USER and target in _SKIPPABLE and not is_exact(source, target)


def _unrounded_gradient(cast: fx.Node) -> fx.Node | None:
    """In backward the user's narrowing is a widening, of a gradient that eager holds in 16 bits."""
    if not (nodes.is_backward(cast) and nodes.widens(cast) and reason_of(cast) is Reason.USER):
        return None
    gradient = nodes.base_of(nodes.operand(cast))
    return gradient if nodes.is_16_bit(gradient) and not nodes.is_rounded(gradient) else None


def _expose_converting_write(write: fx.Node) -> None:
    """Spell out the cast in `half_tensor[...] = float_tensor` and its like."""
    casts = {}
    for source, dtype in nodes.converted_sources(write):
        casts[source, dtype] = nodes.insert(write, compat.CONVERT, source, dtype)
        tag(casts[source, dtype], Reason.USER)
    if not casts:
        return
    result = nodes.value(write)
    sources: Any = write.args[1]
    if isinstance(sources, fx.Node):
        write.update_arg(1, casts[sources, result.dtype])
    else:
        pairs = zip(sources, result, strict=True)
        write.update_arg(1, [casts.get((one, to.dtype), one) for one, to in pairs])


def _round_fill(fill: fx.Node) -> None:
    position = _FILLS.get(fill.target)
    if position is None or not nodes.is_16_bit(fill):
        return
    if would_round(fill.args[position], nodes.dtype_of(fill)):
        round_operand(fill, position, nodes.dtype_of(fill))


def _expose_integer_conversion(cast: fx.Node) -> None:
    """Eager takes an integer to 16 bits by way of fp32, and it is the second step that rounds."""
    if cast.target is not compat.CONVERT or not nodes.is_16_bit(cast) or nodes.is_cast(cast):
        return
    if reason_of(cast) is Reason.USER and would_round(cast.args[0], nodes.dtype_of(cast)):
        cast.update_arg(0, nodes.insert(cast, compat.CONVERT, cast.args[0], torch.float32))


def _asks_for_a_narrower_result(node: fx.Node) -> bool:
    return (
        nodes.is_16_bit(node)
        and compat.argument(node, "dtype") == nodes.dtype_of(node)
        and would_round(compat.argument(node, "self"), nodes.dtype_of(node))
        and not (nodes.is_boundary(node) or nodes.is_view(node))
        and any(user.target is not ops.ROUND for user in node.users)
    )
