"""Tells the partitioner what saving each tensor will cost, once the pass `saved` has run."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fxcast.passes import compat
from fxcast.passes.activations.savable import Savable
from fxcast.passes.activations.tolerance import needs
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import value
from fxcast.passes.matmul.lowering import is_quantizing


def why_no_gain(graph: fx.Graph) -> str | None:
    """For a joint graph or a forward. A ResNet would take longer, for no lower a peak."""
    products = [one for one in graph.nodes if one.target in nodes.MATRIX_OPS]
    sizes = {one: nodes.elements(one) for one in products if not nodes.is_backward(one)}
    normed = sum(size for one, size in sizes.items() if _is_batch_normed(one))
    if 2 * normed <= sum(sizes.values()):
        return None
    return "most of this graph is convolutions and batch norms, whose peak 8 bits do not lower"


def _is_batch_normed(node: fx.Node) -> bool:
    names = map(compat.eager_op_name, nodes.readers(node))
    is_normed = any("batch_norm" in one and "no_training" not in one for one in names)
    return is_normed and node.target is aten.convolution.default


@contextlib.contextmanager
def with_new_sizes(joint: fx.Graph, context: Context) -> Iterator[None]:
    """Has the partitioner weigh each tensor by what it will take, if it is saved."""
    if not context.options.activations or "saved" in context.options.disable or why_no_gain(joint):
        yield
        return
    savable = Savable(joint, context)
    for node in _joins(joint, savable.weights):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    for node, need in needs(joint, is_joint=True).items():
        base = nodes.base_of(node)
        if base.op == "placeholder" or not all(
            isinstance(value(one), Tensor) for one in (node, base)
        ):
            continue
        is_codes = value(node).itemsize == 1 and value(node).is_signed()
        if (is_codes or _is_only_quantized(base)) and base not in savable.weights:
            # The partitioner doubles all that is only stored for backward, as our copies are.
            node.meta["fxcast_saved_bytes"] = 2 * nodes.byte_size(node)
        elif not savable.why_wide(base, [need]):
            whole = savable.blocks(base).encoded_bytes
            node.meta["fxcast_saved_bytes"] = whole * nodes.elements(node) // nodes.elements(base)
    with (
        compat.partitioning_by(lambda node: node.meta.get("fxcast_saved_bytes")),
        # So that backward can get a product's codes from the copy that it has anyway.
        compat.recomputing(aten.clamp_min.default),
        compat.recomputing(aten.clamp_max.default),
    ):
        yield


def _joins(joint: fx.Graph, weights: set[fx.Node]) -> Iterator[fx.Node]:
    """The sums of two branches, as in a residual block.

    To compute one again, backward would at once compute those of all blocks before it.
    """
    stored_from: dict[fx.Node, fx.Node] = {}
    for node in joint.nodes:
        if nodes.is_backward(node) or node in weights or not nodes.is_float(node):
            continue
        size = nodes.elements(node)
        sources = {
            stored_from[one]
            for one in node.all_input_nodes
            if one in stored_from and nodes.elements(one) == size
        }
        is_its_own = len(sources) != 1 or nodes.is_opaque(node)
        stored_from[node] = node if is_its_own else next(iter(sources))
        if node.target is aten.add.Tensor and len(sources) > 1 and compat.memory_budget() == 1:
            yield node


def _is_only_quantized(node: fx.Node) -> bool:
    """Then a product's own codes are as small as a copy, and are rounded only once."""
    uses = [(user, one) for one in nodes.aliases(node) for user in one.users]
    reads = [
        pair
        for pair in uses
        if not (nodes.is_view(pair[0]) or pair[0].target in nodes.SIZE_QUERIES)
    ]
    return bool(reads) and all(
        is_quantizing(user, one) or (nodes.is_cast(user) and _is_only_quantized(user))
        for user, one in reads
    )
