"""Choose the calls whose products may run in 8 bits, and mark them for `scaled`.

Dynamo's graph still knows parameters from buffers, and a call's mark reaches its gradients. A call
is chosen if it has a weight and a value that is none, which leaves out attention's scores. The
vocabulary head is chosen only by name, in the option "precision": it is too sensitive. A
router never is.
"""

from collections.abc import Iterator

from torch import fx

from fxcast.codegen.formats import dtype_name
from fxcast.codegen.quant.scheme import SCHEMES
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph.nodes import example
from fxcast.passes.graph.origin import mark, origin_of
from fxcast.passes.graph.roles import ROUTER, applied_weights, is_product
from fxcast.passes.graph.subgraphs import graphs_in
from fxcast.passes.verdicts import Verdict


def choose(graph: fx.Graph, context: Context) -> list[Decision]:
    if not (context.options.matmul or context.options.precision):
        return []
    default = context.options.matmul
    return [one for part in graphs_in(graph) for one in _choose(part, default)]


def _choose(graph: fx.Graph, default: str | None) -> Iterator[Decision]:
    for call in applied_weights(graph):
        origin = origin_of(call)
        codes = origin.format or default
        if codes not in SCHEMES:
            why = default and f"'precision' says {origin.format}"
        elif origin.is_head and not origin.format:
            why = "it is the vocabulary head, where 8 bits cost much; 'precision' can name it"
        elif origin.is_router:
            why = ROUTER
        elif is_product(call) and example(call).itemsize != 2:
            why = "only 16-bit products are converted"
        else:
            mark(call, origin._replace(codes=codes))
            continue
        if why and is_product(call):
            dtype = (
                dtype_name(example(call).dtype) if codes in (*SCHEMES, "int4") else origin.format
            )
            yield decide(call, Verdict.DECLINED, f"product left in {dtype}", why)
