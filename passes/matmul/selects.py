"""Spell a minimum or a maximum as a select, in a graph whose Triton kernels store fp8.

Triton can corrupt a transposed fp8 store in a kernel that holds `min.NaN` or `max.NaN`
(triton-lang/triton#11111). Inductor emits those for these ops, and may fuse any of them with ours:

    h = relu(x)     ->      h = where(x < 0, 0, x)
"""

from torch import Tensor, fx

from fxcast.passes.compat import OpOverload, aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import operand, value
from fxcast.passes.runtime.scaled_ops import TO_CODES
from fxcast.passes.verdicts import Verdict

# Each with the comparison under which its first operand gives way.
_LOSES: dict[object, OpOverload] = {
    **dict.fromkeys((aten.relu, aten.clamp_min, aten.maximum), aten.lt.Tensor),
    **dict.fromkeys((aten.clamp_max, aten.minimum), aten.gt.Tensor),
}


def selects(graph: fx.Graph, context: Context) -> list[Decision]:
    if not graph.find_nodes(op="call_function", target=TO_CODES):
        return []
    decisions = []
    for node in list(graph.nodes):
        loses = _LOSES.get(getattr(node.target, "overloadpacket", None))
        if loses is None or not value(node).is_floating_point():
            continue
        why = "Triton can corrupt fp8 codes in a kernel that also takes a minimum or a maximum"
        decisions.append(decide(node, Verdict.ADJUSTED, "written as a select", why))
        build, result = Builder(node), value(node)
        x, bound = build.cast(operand(node), result.dtype), (*node.args, 0)[1]
        if isinstance(bound, fx.Node) and isinstance(value(bound), Tensor):
            bound = build.cast(bound, result.dtype)
        else:
            bound = build(aten.full.default, [], bound, dtype=result.dtype, device=result.device)
        is_nan = build(aten.ne.Tensor, bound, bound)
        takes_bound = build(aten.logical_or.default, build(loses, x, bound), is_nan)
        nodes.replace(node, build(aten.where.self, takes_bound, bound, x))
    return decisions
