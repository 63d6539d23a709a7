"""Remove the casts that change no value, and make the rest cheaper.

Every rule is exact: the graph gives the same bits before and after.

    skip    cast(cast(bf16_x, fp32), fp16)      ->  cast(bf16_x, fp16)
    remove  cast(bf16_x, bf16)                  ->  bf16_x
    share   cast(w, bf16), cast(w, bf16)        ->  one cast
    hoist   cast(cat([a, b]), bf16)             ->  cat([cast(a, bf16), cast(b, bf16)])
    sink    cast(bf16_table, fp32)[index]       ->  cast(bf16_table[index], fp32)

Hoisting and sinking leave data movement on the narrow side. They decline where more elements
would be cast than before, or where the caller could see a change of strides or aliasing.
"""

import itertools
from collections.abc import Hashable
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen.formats import is_exact, is_fp8
from fxcast.passes import compat
from fxcast.passes.autocast.lower import reason_of, tag
from fxcast.passes.autocast.pin import is_user_rounding
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import dtype_of, operand, value
from fxcast.passes.verdicts import Reason, Verdict

# Ops that only rearrange or pick the elements of their first argument.
_MOVEMENTS = (
    aten.view.default,
    aten.reshape.default,
    compat.UNSAFE_VIEW,
    aten.permute.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.clone.default,
    aten.cat.default,
    aten.embedding.default,
    aten.gather.default,
    aten.index.Tensor,
    aten.index_select.default,
)

_RESTRIDING = aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy, compat.AS_STRIDED


def simplify(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions: list[Decision] = []
    while True:
        # One rule's result can enable another. Each shortens a chain or moves a cast one way.
        found = [*_collapse_chains(graph), *_move_casts(graph), *_share_duplicates(graph)]
        if not found:
            return decisions
        decisions += found


def _collapse_chains(graph: fx.Graph) -> list[Decision]:
    decisions = []
    for cast in nodes.casts(graph):
        decisions += _skip_exact_step(cast) + _remove_identity(cast)
    return decisions


def _skip_exact_step(cast: fx.Node) -> list[Decision]:
    step = operand(cast)
    if not nodes.widens(step):
        return []
    source = operand(step)
    # A fused intermediate may be more precise than its dtype, so the user's way back must round.
    goes_back = is_user_rounding(cast) and is_exact(dtype_of(source), dtype_of(cast))
    if goes_back and not _is_rounded(source):
        return []
    decision = decide(
        cast, Verdict.ADJUSTED, "shortened", f"the step {nodes.cast_name(step)} changes no value"
    )
    cast.update_arg(0, source)
    if not step.users:
        step.graph.erase_node(step)
    return [decision]


def _is_rounded(node: fx.Node) -> bool:
    base = nodes.base_of(node)
    return nodes.is_rounded(base) or (nodes.is_cast(base) and is_user_rounding(base))


def _remove_identity(cast: fx.Node) -> list[Decision]:
    source = operand(cast)
    if cast.target is not compat.CONVERT or dtype_of(source) != dtype_of(cast):
        return []
    decision = decide(cast, Verdict.REMOVED, "removed", "the value already has this dtype")
    if nodes.escapes(cast) or not nodes.is_dense(value(source)):
        source = nodes.insert(cast, aten.clone.default, source)
    nodes.replace(cast, source)
    return [decision]


def _share_duplicates(graph: fx.Graph) -> list[Decision]:
    decisions = []
    first: dict[Hashable, fx.Node] = {}
    for cast in nodes.casts(graph):
        twin = first.setdefault(
            (id(cast.target), operand(cast), dtype_of(cast), _section(cast)), cast
        )
        if twin is cast or (nodes.escapes(cast) and nodes.escapes(twin)):
            continue
        if reason_of(cast) is Reason.USER:
            tag(twin, Reason.USER)
        decisions.append(decide(cast, Verdict.REMOVED, "shared", f"{twin.name} is the same cast"))
        nodes.replace(cast, twin)
    return decisions


def _move_casts(graph: fx.Graph) -> list[Decision]:
    # Going with the direction of travel lets a cast cross a whole chain in one sweep.
    decisions = [found for node in reversed(graph.nodes) if (found := _hoist(node))]
    return decisions + [found for node in graph.nodes if (found := _sink(node))]


def _hoist(cast: fx.Node) -> Decision | None:
    """Move a narrowing cast before the movement that feeds it."""
    if not nodes.is_cast(cast) or not _can_cross(movement := operand(cast), cast):
        return None
    sources = _moved(movement)
    if dtype_of(cast).itemsize >= dtype_of(movement).itemsize or len(movement.users) > 1:
        return None
    if not statically_known_true(_elements(sources) <= _elements([movement])):
        return None
    if not all(nodes.is_dense(value(one)) for one in (*sources, movement)):
        return None
    if not _layout_is_private(cast, movement):
        return None
    assert callable(cast.target)
    narrow = [nodes.insert(cast, cast.target, source, dtype_of(cast)) for source in sources]
    decision = decide(
        cast, Verdict.ADJUSTED, "moved", f"{movement.name} now moves the narrower dtype"
    )
    nodes.replace(cast, _repeat(movement, narrow, before=cast))
    if not nodes.is_view(movement):
        movement.graph.erase_node(movement)
    return decision


def _sink(movement: fx.Node) -> Decision | None:
    """Move widening casts behind the movement that they feed."""
    if movement.target not in _MOVEMENTS:
        return None
    wide = _moved(movement)
    if not all(
        nodes.widens(one) and len(one.users) == 1 and _can_cross(movement, one) for one in wide
    ):
        return None
    sources = [operand(cast) for cast in wide]
    if len({dtype_of(source) for source in sources}) > 1:
        return None
    if not all(nodes.is_dense(value(source)) for source in sources):
        return None
    if not statically_known_true(_elements([movement]) <= _elements(wide)):
        return None
    if not _layout_is_private(movement, movement):
        return None
    narrow = _repeat(movement, sources, before=movement)
    decision = decide(
        wide[0], Verdict.ADJUSTED, "moved", f"{movement.name} now moves the narrower dtype"
    )
    cast = nodes.insert(movement, compat.CONVERT, narrow, dtype_of(movement), like=wide[0])
    nodes.replace(movement, cast)
    return decision


def _can_cross(movement: fx.Node, cast: fx.Node) -> bool:
    if movement.target not in _MOVEMENTS or "unbacked_bindings" in movement.meta:
        return False
    # Few ops take fp8 or promote, so only plain 16-bit and wider data is moved.
    ends = (cast, operand(cast))
    return (
        _section(movement) == _section(cast)
        and not any(is_fp8(dtype_of(end)) for end in ends)
        and all(dtype_of(source) == dtype_of(movement) for source in _moved(movement))
    )


def _layout_is_private(result: fx.Node, movement: fx.Node) -> bool:
    """Whether nobody can tell if `result` changes between a view and a tensor of its own."""
    if not nodes.is_view(movement):
        return True
    aliases = list(itertools.islice(nodes.aliases(result), nodes.MOST_VIEWS + 1))
    # `as_strided` addresses the memory behind a view.
    is_restrided = any(
        compat.packet_of(user) in _RESTRIDING for one in aliases for user in one.users
    )
    return len(aliases) <= nodes.MOST_VIEWS and not is_restrided and not nodes.escapes(result)


def _moved(movement: fx.Node) -> list[fx.Node]:
    data: Any = movement.args[0]
    return [data] if isinstance(data, fx.Node) else list(data)


def _repeat(movement: fx.Node, data: list[fx.Node], before: fx.Node) -> fx.Node:
    """Add a copy of `movement` that moves `data`."""
    first = data if movement.target is aten.cat.default else data[0]
    assert callable(movement.target)
    rest = movement.args[1:]
    return nodes.insert(before, movement.target, first, *rest, like=movement, **movement.kwargs)


def _section(node: fx.Node) -> Hashable:
    """Nodes of different sections stay apart, or backward would save more than it did."""
    return nodes.is_backward(node), node.meta.get("ac_graph_id"), node.meta.get("recompute")


def _elements(tensors: list[fx.Node]) -> Any:
    return sum(value(tensor).numel() for tensor in tensors)
