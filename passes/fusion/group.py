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

from fxcast.codegen.ir import parse
from fxcast.passes import compat
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import value
from fxcast.passes.runtime import ops
from fxcast.passes.verdicts import Verdict

GROUP_BYTES = 4 << 20
"""Past this size a launch is a few percent of a cast's time, on a CPU and on a GPU."""

_GROUPED: dict[object, compat.OpOverload] = {
    ops.RUN: ops.RUN_GROUP,
    ops.RUN_REUSING: ops.RUN_REUSING,
}


def group(graph: fx.Graph, context: Context) -> list[Decision]:
    weights: dict[Hashable, list[fx.Node]] = defaultdict(list)
    gradients: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for call in graph.nodes:
        if call.target not in _GROUPED or call.kwargs or not parse(call.args[0]).is_groupable:
            continue
        key = (call.target, call.args[0], value(call)[0].device)
        if _source(call).op == "placeholder":
            weights[key].append(call)
        elif all(user.op == "output" for item in call.users for user in nodes.readers(item)):
            gradients[key].append(call)

    decisions = []
    for kind, end in ((weights, 0), (gradients, -1)):
        for calls in kind.values():
            for members in _within_budget(calls):
                decisions += _merge(members, at=members[end])
    compat.sort_topologically(graph)
    return decisions


def _source(call: fx.Node) -> fx.Node:
    return call.all_input_nodes[0]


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
    merged = nodes.insert(at, _GROUPED[at.target], at.args[0], [_source(call) for call in calls])
    decisions = [
        decide(call, Verdict.GROUPED, "grouped", f"one launch casts {len(calls)} tensors")
        for call in calls
    ]
    for position, call in enumerate(calls):
        for item in call.users.copy():
            item.args = (merged, position)
        call.graph.erase_node(call)
    return decisions
