"""Which values of a Dynamo graph a top-k or an arg-max is computed from."""

import operator
from collections.abc import Collection

from torch import fx

from fxcast.passes import compat
from fxcast.passes.graph.nodes import example, tensors_of
from fxcast.passes.graph.origin import call_name
from fxcast.passes.graph.subgraphs import subgraphs

_RANKINGS = ("topk", "argmax", "argmin", "sort", "argsort", "kthvalue")
_EXTREMES = ("max", "min", "amax", "amin")
_COMPARISONS = ("eq", "ne", "ge", "le", "gt", "lt", "isclose")
_KEEP_AN_EXTREME = (
    "getitem",
    "getattr",
    "unsqueeze",
    "view",
    "reshape",
    "expand",
    "expand_as",
    "detach",
    "sub",
    "abs",
)
_BIASES = {"addmm": 0, "baddbmm": 0, "linear": 2}


def ranked(
    graph: fx.Graph, layers: Collection[fx.Node], is_result_ranked: bool = False
) -> set[fx.Node]:
    """Back to the nearest of `layers`, which are included."""
    found = {graph.output_node()} if is_result_ranked else set()
    inner = {holder: module.graph for holder, module in subgraphs(graph)}
    choices, memory = _choices(graph), set[object]()
    for node in reversed(graph.nodes):
        # A write may give nothing, or a view other than the one that is read.
        is_read = node in found or (_writes(node) and not memory.isdisjoint(_memory(node.args[0])))
        sources = node.all_input_nodes if is_read or node in choices else []
        if node in layers or call_name(node) == "scaled_dot_product_attention":
            bias = node.args[_BIASES.get(call_name(node), len(node.args)) :][:1]
            sources = [one for one in sources if one in bias]
        for body in filter(None, map(inner.get, node.all_input_nodes)):
            found |= ranked(body, layers, is_read)
            is_passed_on = not found.isdisjoint(body.find_nodes(op="placeholder"))
            sources = node.all_input_nodes if is_passed_on else []
        found.update(sources)
        memory.update(*map(_memory, sources))
    return found


def _choices(graph: fx.Graph) -> set[fx.Node]:
    """A maximum counts if its place is used, or it is compared. One that pools changes smoothly."""
    found, extremes = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        name = call_name(node).strip("_") if node.op.startswith("call_") else ""
        reads_one = not extremes.isdisjoint(node.all_input_nodes)
        if name in _EXTREMES or (reads_one and name in _KEEP_AN_EXTREME):
            extremes.add(node)
        is_item = reads_one and node.target in (operator.getitem, getattr)
        is_a_place = (
            is_item
            and isinstance(example(node.all_input_nodes[0]), tuple)
            and node.args[1] in (1, -1, "indices")
        )
        if name in _RANKINGS or (is_a_place and node.users) or (reads_one and name in _COMPARISONS):
            found.add(node)
    return found


def _writes(call: fx.Node) -> bool:
    is_in_place = call.op == "call_method" and str(call.target).endswith("_")
    return is_in_place or call.target in (
        operator.setitem,
        operator.iadd,
        operator.isub,
        operator.imul,
    )


def _memory(node: object) -> set[object]:
    tensors = tensors_of(node) if isinstance(node, fx.Node) else []
    return {storage for tensor in tensors for storage in compat.storages_of(tensor)}
