"""Lower regions to explicit casts, each tagged with why it exists.

Composite functions hide their ops from Dynamo's graph, and autocast's lists differ by device and
release. So no list is kept here: AOTAutograd traces each call inside its folded region, and the
dispatcher inserts the casts by its own rules. `mark_origins` runs before that trace, and
`tag_casts` reads its marks on the ATen graph that comes out:

    with autocast(bf16):                    a = cast(x, bf16)       # autocast
        y = x @ w                   ->      b = cast(w, bf16)       # autocast
    return y.half()                         return cast(mm(a, b), fp16)     # user
"""

import enum

import torch
from torch import fx

from fxcast.passes import compat, nodes
from fxcast.passes.decision import Decision, TracedCast, decide
from fxcast.passes.fold import states
from fxcast.passes.origin import mark, origin_of

# The calls that ask for a dtype with no dtype among their arguments.
_CASTING_CALLS = frozenset(
    {"to", "type", "type_as", "half", "bfloat16", "float", "double", "copy_", "copy", "setitem"}
    | {"_foreach_copy_", "redistribute"}
)


class Reason(enum.Enum):
    """Why a cast exists. The gradient of a cast has the reason of that cast."""

    USER = "user"
    AUTOCAST = "autocast"
    INTERNAL = "internal"
    """Part of one eager op: type promotion, or fp32 arithmetic on 16-bit operands."""


def reason_of(cast: fx.Node) -> Reason:
    """Why `cast` exists. One of unknown cause may be the user's, and is treated as such."""
    reason: Reason = cast.meta.get("fxcast_reason", Reason.USER)
    return reason


def tag(cast: fx.Node, reason: Reason) -> None:
    cast.meta["fxcast_reason"] = reason


def mark_origins(graph: fx.Graph) -> list[Decision]:
    """Record, on each call of a Dynamo graph, what the ATen nodes traced from it need to know."""
    for node, state in states(graph):
        origin = origin_of(node)
        mark(node, origin._replace(precision=str(state.precision), may_cast=_may_cast(node)))
    return []


def tag_casts(graph: fx.Graph) -> list[Decision]:
    """Tag each cast of a traced ATen graph with its reason."""
    decisions = []
    for cast in nodes.casts(graph):
        tag(cast, _find_reason(cast))
        moved = nodes.byte_size(nodes.operand(cast)) + nodes.byte_size(cast)
        facts = (nodes.is_backward(cast), moved, _undoes_users_cast(cast))
        traced = TracedCast(nodes.cast_name(cast), reason_of(cast).value, *facts)
        cast.meta["fxcast_cast"] = traced
        decisions.append(decide(cast, f"{traced.reason} cast {traced.conversion}", _explain(cast)))
    return decisions


def _may_cast(call: fx.Node) -> bool:
    """Whether `call` asks for a dtype, or is code that we cannot see into."""
    name = origin_of(call).call
    arguments = (*call.args, *call.kwargs.values())
    if name in _CASTING_CALLS or any(isinstance(one, torch.dtype) for one in arguments):
        return True
    package = str(getattr(call.target, "__module__", "")).partition(".")[0]
    is_op = call.op == "call_method" or package in ("torch", "_operator")
    return not is_op


def _find_reason(cast: fx.Node) -> Reason:
    origin = origin_of(cast)
    if not compat.is_a_whole_eager_op(cast):
        return Reason.INTERNAL
    if origin.may_cast:
        return Reason.USER
    autocast_is_on = nodes.value(cast).device.type in origin.precision
    return Reason.AUTOCAST if autocast_is_on else Reason.INTERNAL


def _undoes_users_cast(cast: fx.Node) -> bool:
    first = nodes.operand(cast)
    return (
        nodes.is_cast(first)
        and reason_of(first) is Reason.USER
        and nodes.dtype_of(nodes.operand(first)) == nodes.dtype_of(cast)
    )


def _explain(cast: fx.Node) -> str:
    origin = origin_of(cast)
    cause = {
        Reason.USER: f"written as {origin.call}",
        Reason.AUTOCAST: f"{origin.call} under {origin.precision}",
        Reason.INTERNAL: f"inside {origin.call}",
    }[reason_of(cast)]
    return f"gradient, {cause}" if nodes.is_backward(cast) else cause
