"""The factors of balanced products, as nodes. codegen/quant/balance.py says what they are for.

Products that read the same input, as q, k and v do, get the same factors, and so share its codes.
"""

from collections import defaultdict
from collections.abc import Collection

from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fxcast.codegen.products.kernels import SURVEY
from fxcast.codegen.quant import balance
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import operand, value
from fxcast.passes.graph.origin import origin_of
from fxcast.passes.graph.roles import from_weights, is_weight
from fxcast.passes.matmul.lowering import as_stored, quantizing, source_of

_KEEP_CHANNELS = {
    *(aten.view, compat.UNSAFE_VIEW.overloadpacket, aten.expand, aten.permute, aten.clone),
    *(aten.unsqueeze, aten.squeeze, aten.alias, aten.detach),
}


class Balancer:
    def __init__(self, graph: fx.Graph, build: Builder, products: Collection[fx.Node]) -> None:
        """`products` are those of the forward that may be balanced."""
        self._build, self._factors = build, dict[object, fx.Node]()
        weights = from_weights(graph) if products else set()
        self._sides = {one: _weights_side(one, weights) for one in products}
        groups: dict[object, list[fx.Node]] = defaultdict(list)
        self._groups: dict[fx.Node, list[fx.Node]] = {}
        for node, side in self._sides.items():
            depth = compat.expression(value(operand(node, -2)).shape[-1])
            group = groups[_channels(operand(node, -1 - side)), depth, origin_of(node).codes]
            if group and not _moved_before(operand(node, side - 2), group[0]):
                group = []
            group.append(node)
            self._groups[node] = group
        self._weights = {one: operand(one, side - 2) for one, side in self._sides.items()}

    def of_forward(self, packs: bool) -> list[fx.Node]:
        """For the left and the right operand of the product at the builder's place."""
        build, group = self._build, self._groups[self._build.place]
        key = group[0], packs, build.place.meta.get("ac_graph_id")
        if key not in self._factors:
            energies = [self._energies(one, packs) for one in group]
            self._factors[key] = build.inlined(balance.channel_factors, *energies)
        return self._pair(self._factors[key], self._sides[build.place])

    def of_gradient(self, saved: fx.Node, side: int, packs: bool) -> list[fx.Node]:
        """The same for a gradient's product, whose sum runs down the matrix `saved`."""
        build, (stored, is_transposed) = self._build, as_stored(saved)
        with quantizing(build, saved):
            if packs:
                factors = build.inlined(lambda x: SURVEY(x, is_transposed)[0], stored)
            else:
                factors = build.inlined(balance.magnitudes, saved)
        if not (is_weight(stored, build.place) or "recompute" in nodes.base_of(saved).meta):
            # They are few, and the forward has the rows at hand.
            factors.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return self._pair(factors, side)

    def _pair(self, factors: fx.Node, divided_side: int) -> list[fx.Node]:
        inverse = self._build(aten.reciprocal.default, factors)
        return [factors, inverse] if divided_side else [inverse, factors]

    def _energies(self, product: fx.Node, packs: bool) -> fx.Node:
        build = self._build
        weight = source_of(build, self._weights[product], packs)
        weight = build(aten.select.int, weight, 0, 0) if value(weight).dim() == 3 else weight
        weight = build.transposed(weight) if self._sides[product] else weight
        if packs:
            return build.inlined(lambda *args: SURVEY(*args)[1].sum(0), *as_stored(weight))
        return build.inlined(_energies, weight)


def _energies(weight: Tensor) -> Tensor:
    return balance.energies(weight, balance.magnitudes(weight))


def _weights_side(product: fx.Node, weights: set[fx.Node]) -> int:
    left, right = (
        (is_weight(one, product), one in weights)
        for one in (operand(product, -2), operand(product, -1))
    )
    return int(left <= right)


def _channels(rows: fx.Node) -> fx.Node:
    for _ in range(nodes.MOST_VIEWS):
        if not (nodes.is_cast(rows) or compat.packet_of(rows) in _KEEP_CHANNELS):
            break
        rows = operand(rows)
    return rows


def _moved_before(weight: fx.Node, place: fx.Node) -> bool:
    """Moves up the views and casts that give `weight`, unless it needs more than those."""
    chain: list[fx.Node] = []
    while weight > place:
        is_movable = nodes.is_view(weight) or nodes.is_cast(weight)
        if not is_movable or any(one > place for one in weight.all_input_nodes[1:]):
            return False
        chain.append(weight)
        weight = operand(weight)
    if weight is place:
        return False
    for node in reversed(chain):
        place.prepend(node)
    return True
