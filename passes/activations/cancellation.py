"""Finds the sums of gradients that may cancel, and so magnify the error of a saved value.

The gradient of `(a * b).sum(-1)` is a multiple of `b`. If `a` was normalized, backward then takes a
multiple of `a` away, and for close vectors little is left. A gradient that has passed a product by
weights is like no saved value any more, so the norms inside a network are safe.
"""

from torch import fx

from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import elements


def cancelling(graph: fx.Graph, gradients: set[fx.Node]) -> set[fx.Node]:
    """The gradients that are terms of such a sum, or that those are computed from."""
    given: set[fx.Node] = set()  # from the caller, through no product: they may be like anything
    uniform: set[fx.Node] = set()  # the same along each row
    shaped: dict[fx.Node, fx.Node] = {}  # multiples of this value of the forward
    found: set[fx.Node] = set()
    for node in filter(gradients.__contains__, graph.nodes):
        inputs = [one for one in node.all_input_nodes if one in gradients and elements(one)]
        saved = [
            one for one in node.all_input_nodes if one not in gradients and nodes.is_float(one)
        ]
        if inputs and nodes.is_opaque(node):
            continue
        if given.issuperset(inputs):
            given.add(node)
        whole = [one for one in saved if elements(one) == elements(node)]
        is_uniform = bool(inputs) and all(
            one in uniform or elements(one) < elements(node) for one in inputs
        )
        if is_uniform and whole and compat.packet_of(node) in (aten.mul, aten.div):
            shaped[node] = root_of(whole[0])
        elif inputs and all(one in shaped for one in inputs):
            shaped[node] = shaped[inputs[0]]
        if is_uniform and not whole:
            uniform.add(node)
        if compat.packet_of(node) in (aten.add, aten.sub) and len(inputs) == 2:
            a, b = map(shaped.get, inputs)
            if a is not b and (node in given or (a and b)):
                found.add(node)
    for node in reversed(graph.nodes):
        if node in found:
            found.update(one for one in node.all_input_nodes if one in given or one in shaped)
    return found


def root_of(node: fx.Node) -> fx.Node:
    """The stored tensor that `node` is computed from, element by element."""
    for _ in range(nodes.MOST_VIEWS):
        sources = [one for one in node.all_input_nodes if nodes.is_float(one)]
        if not sources or nodes.is_opaque(node):
            break
        node = max(sources, key=elements)
    return node
