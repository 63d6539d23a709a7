"""The values of a forward whose role keeps them from being saved in 8 bits."""

from torch import fx

from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import operand
from fxcast.passes.graph.roles import is_weight_input
from fxcast.passes.matmul.lowering import is_quantizing

_LEAST_MASK = 1000

_TAKE_A_VALUE = {
    *(aten.full, aten.full_like, aten.scalar_tensor, aten.constant_pad_nd, aten.scatter),
    *(aten.add, aten.sub, aten.rsub, aten.mul),
}
_UNMASK = {aten.sigmoid, aten.tanh, aten.erf, aten.exp, aten.relu, aten.rsqrt, aten.sin, aten.cos}
_SUMS = {aten.sum, aten.mean, aten.var, aten.var_mean}
_KEEP_A_MASK = {aten.add, aten.sub, aten.pow, aten.clone}


def exact_by_role(graph: fx.Graph, weights: set[fx.Node]) -> dict[fx.Node, str]:
    """Each with the reason. Of a joint graph, only the forward counts."""
    forward = [one for one in graph.nodes if not nodes.is_backward(one)]
    lengths = [one for one in forward if compat.eager_op(one) is aten.linalg_vector_norm]
    attending = [one for node in forward for one in _activations_in(node, weights)]
    roles = {
        "it may hold a mask, which would drown its other values": _masked(forward),
        "its direction is compared with another's, which could cancel": _with_sources(lengths),
        "it is an operand of attention, or of another product of two activations": _with_sources(
            attending
        ),
    }
    return {node: why for why, found in roles.items() for node in found}


def _masked(forward: list[fx.Node]) -> set[fx.Node]:
    """What is computed from a huge constant, or from an input that could hold one.

    A value that is summed as it is, by a product or a norm, can hold no mask.
    """
    summed: set[fx.Node] = set()
    for node in reversed(forward):
        passes_on = (
            nodes.is_view(node) or nodes.is_cast(node) or compat.packet_of(node) in _KEEP_A_MASK
        )
        summed.update(node.all_input_nodes if passes_on and node in summed else _summed_by(node))
    found: set[fx.Node] = set()
    for node in forward:
        if node in summed or compat.packet_of(node) in _UNMASK or not nodes.is_float(node):
            continue
        if _may_bring_a_mask(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _summed_by(node: fx.Node) -> list[fx.Node]:
    if node.target in nodes.MATRIX_PRODUCTS:
        return [operand(node, -2), operand(node, -1)]
    first = node.all_input_nodes[:1]
    is_sum = compat.packet_of(node) in _SUMS or node.target in (
        *nodes.CONVOLUTIONS,
        compat.GROUPED_MM,
    )
    return [one for one in first if is_sum or is_quantizing(node, one)]


def _may_bring_a_mask(node: fx.Node) -> bool:
    if node.op != "call_function":
        return not is_weight_input(node)
    if compat.packet_of(node) in _TAKE_A_VALUE:
        numbers = (
            one for one in (*node.args, *node.kwargs.values()) if isinstance(one, int | float)
        )
        return any(abs(one) >= _LEAST_MASK for one in numbers)
    return node.target is aten.log.default


def _activations_in(product: fx.Node, weights: set[fx.Node]) -> list[fx.Node]:
    """Both operands, if neither is a weight. A plain matrix that is passed in may stand for one."""
    if product.target not in nodes.MATRIX_PRODUCTS or weights & {*(pair := _summed_by(product))}:
        return []
    return pair if nodes.value(product).dim() > 2 or not any(map(_is_given, pair)) else []


def _with_sources(values: list[fx.Node]) -> set[fx.Node]:
    """Also all that backward could compute them from, back to the nearest products."""
    found: set[fx.Node] = set()
    while values:
        if (node := values.pop()) not in found:
            found.add(node)
            values += [] if nodes.is_opaque(node) else node.all_input_nodes
    return found


def _is_given(node: fx.Node) -> bool:
    base = nodes.base_of(node)
    return nodes.base_of(operand(base) if nodes.is_cast(base) else base).op == "placeholder"
