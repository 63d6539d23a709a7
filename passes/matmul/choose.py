"""Choose the calls whose products may run in 8 bits, and mark them for `scaled`.

Dynamo's graph still knows parameters from buffers, and a call's mark reaches its gradients. A call
is chosen if it has a weight and a value that is none, which leaves out attention's scores. The
vocabulary head is chosen only by name, in the option "precision": it is too sensitive.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn

from fxcast.codegen.formats import dtype_name
from fxcast.codegen.scaling import CODES
from fxcast.passes import compat
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph.nodes import example
from fxcast.passes.graph.origin import call_name, mark, origin_of
from fxcast.passes.graph.subgraphs import graphs_in
from fxcast.passes.verdicts import Verdict

# Only for reports and for finding the head: `scaled` takes the products of any call.
_PRODUCT_CALLS = ("linear", "matmul", "einsum", "mm", "addmm", "bmm", "baddbmm", "tensordot")

SMALLEST_VOCABULARY = 10_000


def choose(graph: fx.Graph, context: Context) -> list[Decision]:
    if not (context.options.matmul or context.options.precision):
        return []
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    parameters = frozenset(at for at, node in inputs if _is_parameter(node))
    default = context.options.matmul
    return [one for part in graphs_in(graph) for one in _choose(part, default, parameters)]


def _choose(graph: fx.Graph, default: str | None, parameters: frozenset[int]) -> Iterator[Decision]:
    calls, products = _calls_and_products(graph)
    heads = _heads(graph, products)
    for call in calls:
        origin = origin_of(call)
        codes = origin.format or default
        if codes not in CODES:
            why = default and f"'precision' says {origin.format}"
        elif call in heads and not origin.format:
            why = "it is the vocabulary head, where 8 bits cost much; 'precision' can name it"
        elif call in products and example(call).itemsize != 2:
            why = "only 16-bit products are converted"
        else:
            mark(call, origin._replace(codes=codes, parameters=parameters))
            continue
        if why and call in products:
            dtype = origin.format if codes not in CODES else dtype_name(example(call).dtype)
            yield decide(call, Verdict.DECLINED, f"product left in {dtype}", why)


def vocabulary_heads(graph: fx.Graph) -> set[fx.Node]:
    return _heads(graph, _calls_and_products(graph)[1])


def _calls_and_products(graph: fx.Graph) -> tuple[list[fx.Node], dict[fx.Node, None]]:
    weights = _weights(graph)
    calls = [node for node in graph.nodes if _applies_a_weight(node, weights)]
    return calls, dict.fromkeys(call for call in calls if call_name(call) in _PRODUCT_CALLS)


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [one for one in node.all_input_nodes if isinstance(example(one), Tensor)]


def _is_parameter(node: fx.Node) -> bool:
    return isinstance(example(node), nn.Parameter)


def _weights(graph: fx.Graph) -> set[fx.Node]:
    """The parameters, and what is computed from them alone."""
    weights: set[fx.Node] = set()
    for node in graph.nodes:
        sources = [one for one in node.all_input_nodes if one in weights]
        if _is_parameter(node) or (sources and weights.issuperset(_tensors(node))):
            weights.add(node)
    return weights


def _applies_a_weight(node: fx.Node, weights: set[fx.Node]) -> bool:
    if not node.op.startswith("call_") or node in weights or compat.only_runs_subgraphs(node):
        return False
    floats = [one for one in _tensors(node) if example(one).is_floating_point()]
    has_matrix = any(one in weights and example(one).dim() > 1 for one in floats)
    return has_matrix and not weights.issuperset(floats)


def _heads(graph: fx.Graph, products: dict[fx.Node, None]) -> set[fx.Node]:
    """The products called `lm_head`, and the last ones if they are as wide as a vocabulary."""
    tables = {
        compat.example_size(example(_tensors(node)[-1 if is_functional else 0]).shape[0])
        for node in graph.nodes
        if (is_functional := node.target is nn.functional.embedding)
        or node.target is torch.embedding
    }
    feeding: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in products or node in feeding:
            feeding.update(node.all_input_nodes)

    def is_head(call: fx.Node) -> bool:
        if origin_of(call).module.rpartition(".")[2] == "lm_head":
            return True
        columns = compat.example_size((1, *example(call).shape)[-1])
        depth = min(compat.example_size((1, *example(one).shape)[-1]) for one in _tensors(call))
        is_wide = columns in tables or columns >= SMALLEST_VOCABULARY
        return call not in feeding and is_wide and columns > depth

    return set(filter(is_head, products))
