"""Store a small table of sines once, where Inductor would compute it for each of its readers' rows.

    y = mul(q, unsqueeze(cos(angles)))      ->      y = mul(q, unsqueeze(stored(cos(angles))))

Rotary embeddings have one table for all heads and layers. On the CPU a sine costs more than a load.
"""

from torch import fx

from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import value
from fxcast.passes.runtime import ops
from fxcast.passes.verdicts import Verdict

_MOST_STEPS = 6


def tables(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    for node in list(graph.nodes):
        is_a_sine = node.target in (aten.cos.default, aten.sin.default)
        if is_a_sine and value(node).is_cpu and _is_broadcast(node):
            readers, stored = list(node.users), nodes.insert(node.next, ops.STORED, node, like=node)
            for reader in readers:
                reader.replace_input_with(node, stored)
            decisions.append(decide(node, Verdict.REWRITTEN, "stored", "many rows read it"))
    return decisions


def _is_broadcast(table: fx.Node) -> bool:
    reached = {table}
    for _ in range(_MOST_STEPS):
        reached = {user for one in reached for user in one.users if not nodes.is_boundary(user)}
        if any(nodes.elements(one) > nodes.elements(table) for one in reached):
            return True
    return False
