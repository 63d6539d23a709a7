"""The values of a forward whose role keeps them from being saved in 8 bits."""

from torch import fx

from fxcast.passes import compat
from fxcast.passes.activations.masks import masked
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import operand


def exact_by_role(graph: fx.Graph, weights: set[fx.Node]) -> dict[fx.Node, str]:
    """Each with the reason. The partitioner may save what backward computes from them, too."""
    gradients = nodes.gradients(graph)
    values = [one for one in graph.nodes if one not in gradients]
    lengths = [one for one in values if compat.eager_op(one) is aten.linalg_vector_norm]
    attending = [one for node in values for one in _activations_in(node, weights)]
    roles = {
        "it may hold a mask, which would drown its other values": masked(values, weights),
        "its direction is compared with another's, which could cancel": _with_sources(lengths),
        "it is an operand of attention, or of another product of two activations": _with_sources(
            attending
        ),
    }
    return {node: why for why, found in roles.items() for node in found}


def _activations_in(product: fx.Node, weights: set[fx.Node]) -> list[fx.Node]:
    """Both operands, if neither is a weight. A plain matrix that is passed in may stand for one."""
    if product.target not in nodes.MATRIX_PRODUCTS:
        return []
    pair = [operand(product, -2), operand(product, -1)]
    is_plain = nodes.value(product).dim() == 2 and any(map(_is_given, pair))
    return [] if is_plain or weights.intersection(pair) else pair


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
