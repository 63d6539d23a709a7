"""Save a copy of an input that the forward goes on to overwrite.

The partitioner may save an input, and have backward compute from it again what eager saves. If the
forward writes to that input, backward would read the new values:

    y = x * (m + 1); m.mul_(2)      saves m     ->      saves clone(m)
"""

from torch import fx

from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.halves import Halves
from fxcast.passes.graph.nodes import operand
from fxcast.passes.verdicts import Verdict


def overwritten(halves: Halves, context: Context) -> list[Decision]:
    written, by_backward = _written(halves.forward), _written(halves.backward)
    results, decisions = halves.results(), []
    for saved in halves.saved():
        if (base := nodes.base_of(saved.result)) in written and saved.input not in by_backward:
            results[saved.position] = _of_a_copy(saved.result, base, written[base])
            why = "the forward writes to it"
            decisions.append(decide(written[base], Verdict.ADJUSTED, "input saved as a copy", why))
    if decisions:
        halves.forward.output_node().args = (tuple(results),)
    return decisions


def _written(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The inputs, each with the node that writes to it."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {operand(one): one for one in copies if operand(one).op == "placeholder"}


def _of_a_copy(view: fx.Node, base: fx.Node, write: fx.Node) -> fx.Node:
    if view is base:
        return nodes.insert(write, aten.clone.default, base)
    copy = _of_a_copy(operand(view), base, write)
    return nodes.repeat(view, write.graph.output_node(), {operand(view): copy})
