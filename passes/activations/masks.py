"""Finds the values that may hold an additive mask, such as -1e9, beside ordinary numbers.

A mask comes in with an input, with a huge constant, or with any tensor that is added to a product's
result and is no bias. A value that is summed as it is, by a product or a norm, can hold none.
"""

from torch import Tensor, fx

from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import operand, value
from fxcast.passes.graph.roles import is_weight_input
from fxcast.passes.matmul.lowering import is_quantizing

_LEAST_MASK = 1000

_TAKE_A_VALUE = {
    *(aten.full, aten.full_like, aten.scalar_tensor, aten.constant_pad_nd, aten.scatter),
    *(aten.add, aten.sub, aten.rsub, aten.mul),
}
_JOIN = {aten.add, aten.sub, aten.where, aten.cat, aten.minimum, aten.addmm, aten.baddbmm}
_UNMASK = {aten.sigmoid, aten.tanh, aten.erf, aten.exp, aten.relu, aten.rsqrt, aten.sin, aten.cos}
_SUMS = {aten.sum, aten.mean, aten.var, aten.var_mean, aten.convolution}
_KEEP_A_MASK = {aten.add, aten.sub, aten.pow, aten.clone}


def masked(values: list[fx.Node], weights: set[fx.Node]) -> set[fx.Node]:
    """`values` are those of a graph that depend on no gradient, in its order."""
    summed: set[fx.Node] = set()
    for node in reversed(values):
        is_move = nodes.is_view(node) or nodes.is_cast(node)
        passes_on = node in summed and (is_move or compat.packet_of(node) in _KEEP_A_MASK)
        summed.update(node.all_input_nodes if passes_on else _summed_by(node))
    found, computed = set[fx.Node](), set[fx.Node]()
    for node in values:
        inputs = node.all_input_nodes
        if not (summed.isdisjoint(inputs) and computed.isdisjoint(inputs)):
            computed.add(node)
        if node in summed or compat.packet_of(node) in _UNMASK or not nodes.is_float(node):
            continue
        others = [one for one in inputs if one not in computed and one not in summed]
        is_joined = compat.packet_of(node) in _JOIN and any(
            _may_be_one(one, weights) for one in others
        )
        if is_joined or _brings_one(node) or not found.isdisjoint(inputs):
            found.add(node)
    return found


def _summed_by(node: fx.Node) -> list[fx.Node]:
    if node.target in nodes.MATRIX_PRODUCTS:
        return [operand(node, -2), operand(node, -1)]
    is_sum = compat.packet_of(node) in _SUMS or node.target is compat.GROUPED_MM
    return [one for one in node.all_input_nodes[:1] if is_sum or is_quantizing(node, one)]


def _may_be_one(term: fx.Node, weights: set[fx.Node]) -> bool:
    tensor = value(term)
    if not isinstance(tensor, Tensor) or tensor.itemsize == 1 or nodes.elements(term) == 1:
        return False
    return term not in weights or nodes.elements(term) > max(
        map(compat.example_size, tensor.shape), default=0
    )


def _brings_one(node: fx.Node) -> bool:
    if node.op != "call_function":
        return not is_weight_input(node)
    numbers = [one for one in (*node.args, *node.kwargs.values()) if isinstance(one, int | float)]
    return compat.packet_of(node) in _TAKE_A_VALUE and any(
        abs(one) >= _LEAST_MASK for one in numbers
    )
