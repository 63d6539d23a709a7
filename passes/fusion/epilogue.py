"""Apply what follows an int8 product before its result leaves the cache, on the CPU.

    y = packed_product(a, b)
    z = add(x, y)                   ->      z = product_then(a, b, "add(in0, in1)", [x, None])

That covers a residual, an activation, and the sum of several products' gradients. The product
rounds as it would have, so only its own result is spared.
"""

from torch import fx

from fxcast.codegen.products.kernels import PACKED_PRODUCT, PRODUCT_THEN
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.fusion.rowwise import Rowwise, is_step, is_stored, rowwise
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import dtype_of
from fxcast.passes.verdicts import Verdict

_MOST_FOLLOWED = 12


def epilogue(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    products = graph.find_nodes(op="call_function", target=PACKED_PRODUCT)
    # The last of several that are summed can take the sum with the least waiting.
    for node in [] if context.options.is_strict else reversed(products):
        if found := _following(node):
            decisions.append(decide(node, Verdict.FUSED, "fused", "with what follows the product"))
            _fuse(node, found)
    if decisions:
        graph.eliminate_dead_code()
    return decisions


def _following(product: fx.Node) -> Rowwise | None:
    """The ops up to the first result that is stored, if they alone read the product."""
    last = product
    for _ in range(_MOST_FOLLOWED):
        if not (readers := list(nodes.readers(last))) or not all(map(is_step, readers)):
            return None
        last = max(readers)
        is_read_whole = any(map(nodes.is_boundary, nodes.readers(last)))
        is_a_sum = last.target is aten.add.Tensor and dtype_of(last) == dtype_of(product)
        if is_stored(last) or is_read_whole or (is_a_sum and last in nodes.readers(product)):
            break
    if not (found := rowwise(last)) or (product, True, True) not in found.inputs:
        return None
    inner = (product, *found.steps - {last})
    return found if all(found.steps.issuperset(nodes.readers(one)) for one in inner) else None


def _fuse(product: fx.Node, found: Rowwise) -> None:
    build = Builder(found.roots[0], like=product)
    inputs = found.operands(build, product, own=product)
    fused = build(PRODUCT_THEN, *product.args, str(found.kernel), inputs)
    result = build(aten.reshape.default, fused, build.shape(found.roots[0]))
    found.roots[0].replace_all_uses_with(result)
    for step in sorted(found.steps, reverse=True):  # so that another product sees who reads it
        if not step.users:
            step.graph.erase_node(step)
