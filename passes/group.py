"""Give small casts of weights, and of their gradients, one launch between them.

For a small tensor the launch is the whole cost. Weights are there from the start, so their casts
can move up to the first of them; gradients are only returned, so theirs can wait for the last:

    a = run(kernel, [w])                a, b = run_group(kernel, [w, bias])
    ...                         ->      ...
    b = run(kernel, [bias])

A moved cast holds memory for longer, so a group ends at `GROUP_BYTES`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from torch import fx

from fxcast.passes import compat, nodes, ops
from fxcast.passes.decision import Decision, decide
from fxcast.passes.nodes import value

GROUP_BYTES = 4 << 20
"""Past this size a launch is a few percent of a cast's time, on a CPU and on a GPU."""


def group(graph: fx.Graph) -> list[Decision]:
    weights: dict[Hashable, list[fx.Node]] = defaultdict(list)
    gradients: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for call in graph.find_nodes(op="call_function", target=ops.RUN):
        if len(call.args[1]) > 1 or len(value(call)) > 1:
            continue
        key = (call.args[0], value(call)[0].device)
        if _is_graph_input(_source(call)):
            weights[key].append(call)
        elif all(user.op == "output" for item in call.users for user in nodes.readers(item)):
            gradients[key].append(call)

    decisions = []
    for calls in weights.values():
        for members in _within_budget(calls):
            for call in members[1:]:
                _move_views(_source(call), before=members[0])
            decisions += _merge(members, at=members[0])
    for calls in gradients.values():
        for members in _within_budget(calls):
            decisions += _merge(members, at=members[-1])
    compat.sort_topologically(graph)
    return decisions


def _source(call: fx.Node) -> fx.Node:
    return call.all_input_nodes[0]


def _is_graph_input(node: fx.Node) -> bool:
    while nodes.is_view(node) and len(node.all_input_nodes) == 1:
        node = nodes.operand(node)
    return node.op in ("placeholder", "get_attr")


def _move_views(node: fx.Node, before: fx.Node) -> None:
    if node.op != "placeholder" and node > before:
        for source in node.all_input_nodes:
            _move_views(source, before)
        before.prepend(node)


def _within_budget(calls: list[fx.Node]) -> Iterator[list[fx.Node]]:
    members: list[fx.Node] = []
    total = 0
    for call in calls:
        result = value(call)[0]
        size = result.numel() * result.element_size()
        if not isinstance(size, int) or size > GROUP_BYTES:
            continue
        if total + size > GROUP_BYTES:
            yield members
            members, total = [], 0
        members.append(call)
        total += size
    if members:
        yield members


def _merge(calls: list[fx.Node], at: fx.Node) -> list[Decision]:
    if len(calls) == 1:
        return []
    merged = nodes.insert(at, ops.RUN_GROUP, at.args[0], [_source(call) for call in calls])
    decisions = [
        decide(call, "grouped", f"one launch casts {len(calls)} tensors") for call in calls
    ]
    for position, call in enumerate(calls):
        for item in call.users.copy():
            item.args = (merged, position)
        call.graph.erase_node(call)
    return decisions
