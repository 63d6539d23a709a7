"""Lower regions to explicit casts, each tagged with why it exists.

Composite functions hide their ops from Dynamo's graph, and autocast's lists differ by device and
release. So no list is kept here: AOTAutograd traces each call inside its folded region, and the
dispatcher inserts the casts by its own rules. `mark_origins` runs before that trace, and
`tag_casts` reads its marks on the ATen graph that comes out:

    with autocast(bf16):                    a = cast(x, bf16)       # autocast
        y = x @ w                   ->      b = cast(w, bf16)       # autocast
    return y.half()                         return cast(mm(a, b), fp16)     # user
"""

from collections.abc import Container

import torch
from torch import fx

from fxcast.passes import compat
from fxcast.passes.autocast.fold import states
from fxcast.passes.autocast.twins import twin_of
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, TracedCast, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.autocast_state import OFF, Precision
from fxcast.passes.graph.origin import Origin, mark, origin_of
from fxcast.passes.verdicts import Reason, Verdict

# What assigning to a tensor, or to a part of one, becomes.
_COPIES = (aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default)


def reason_of(cast: fx.Node) -> Reason:
    """Why `cast` exists. One of unknown cause may be the user's, and is treated as such."""
    reason: Reason = cast.meta.get("fxcast_reason", Reason.USER)
    return reason


def tag(cast: fx.Node, reason: Reason) -> None:
    cast.meta["fxcast_reason"] = reason


def mark_origins(graph: fx.Graph, context: Context) -> list[Decision]:
    """Record, on each call of a Dynamo graph, what the ATen nodes traced from it need to know."""
    decisions = []
    for node, state in states(graph):
        origin = origin_of(node)
        mark(
            node,
            origin._replace(
                precision=state.precision, may_cast=origin.may_cast and _may_cast(node)
            ),
        )
        if state.precision != OFF and (twin := twin_of(node)):
            decisions.append(
                decide(node, Verdict.ADJUSTED, "opened", "autocast acts on the ops inside it")
            )
            nodes.retarget(node, twin)
        elif _is_opaque_to_autocast(node, state.precision):
            why = "it is a custom op with no rule; add one with torch.library.register_autocast"
            decisions.append(decide(node, Verdict.DECLINED, "not autocast inside", why))
    return decisions


def tag_casts(graph: fx.Graph, context: Context) -> list[Decision]:
    """Tag each conversion of a traced ATen graph with its reason."""
    converting_calls = {origin_of(node) for node in graph.nodes if nodes.converted_sources(node)}
    for cast in graph.find_nodes(op="call_function", target=compat.CONVERT):
        if _is_asked_for(cast):
            converting_calls.add(origin_of(cast))
        tag(cast, _find_reason(cast, converting_calls))
    return [_describe(cast) for cast in nodes.casts(graph)]


def is_result_of_its_call(node: fx.Node) -> bool:
    """Whether the user's call returns the values of `node`, with no more work done on them."""
    call, pending = origin_of(node), [node]
    while pending:
        for reader in nodes.readers(pending.pop()):
            if reader.op == "output" or origin_of(reader) != call:
                return True
            if reader.target in _COPIES or compat.functional_collective(reader.target):
                pending.append(reader)
    return False


def _is_opaque_to_autocast(call: fx.Node, precision: Precision) -> bool:
    name = compat.custom_op(call)
    return name is not None and any(
        not compat.has_autocast_rule(name, device) for device, _ in precision.dtypes
    )


def _may_cast(call: fx.Node) -> bool:
    """Whether `call` names a dtype, or is code that we cannot see into."""
    names_a_dtype = any(isinstance(one, torch.dtype) for one in (*call.args, *call.kwargs.values()))
    return names_a_dtype or not compat.is_torchs_own_call(call)


def _is_asked_for(cast: fx.Node) -> bool:
    """Whether `cast` is the point of its call, as in `x.half()` or `arange(9, dtype=bf16)`."""
    could_be = compat.is_a_whole_eager_op(cast) or origin_of(cast).may_cast
    return could_be and not nodes.is_backward(cast) and is_result_of_its_call(cast)


def _find_reason(cast: fx.Node, converting_calls: Container[Origin]) -> Reason:
    origin = origin_of(cast)
    if _is_asked_for(cast):
        return Reason.USER
    if not compat.is_a_whole_eager_op(cast):
        return Reason.INTERNAL
    if origin.may_cast or (nodes.is_backward(cast) and origin in converting_calls):
        return Reason.USER
    autocast_is_on = origin.precision.on(nodes.value(cast).device.type) is not None
    return Reason.AUTOCAST if autocast_is_on else Reason.INTERNAL


def _describe(cast: fx.Node) -> Decision:
    moved = nodes.byte_size(nodes.operand(cast)) + nodes.byte_size(cast)
    reason = reason_of(cast)
    cast.meta["fxcast_cast"] = TracedCast(
        from_dtype=nodes.dtype_of(nodes.operand(cast)),
        to_dtype=nodes.dtype_of(cast),
        reason=reason,
        backward=nodes.is_backward(cast),
        bytes=moved,
        undoes_users_cast=_undoes_users_cast(cast),
    )
    what = f"{reason.value} cast {nodes.cast_name(cast)}"
    return decide(cast, Verdict.TRACED, what, _explain(cast))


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
