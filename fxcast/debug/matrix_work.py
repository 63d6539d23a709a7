"""How many multiplications a matrix product takes, be it an op or a call of a Dynamo graph."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from fxcast.debug import compat
from fxcast.passes.compat import example_size
from fxcast.passes.graph.origin import call_name
from fxcast.passes.graph.subgraphs import calls_in

# Which of its tensors has the length of the sums as its last size.
_LEFT_OPERAND = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "_scaled_mm", "_int_mm", "_grouped_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm"), 1),
}
_CONVOLUTIONS = ("convolution", "conv1d", "conv2d", "conv3d")
PRODUCTS = frozenset((*_LEFT_OPERAND, *_CONVOLUTIONS, "einsum", "multi_head_attention_forward"))


def matrix_work(name: str, args: Sequence[Any], result: Any) -> int:
    """Fused attention is not counted."""
    if name not in PRODUCTS:
        return 0
    shapes = [_shape(one) for one in compat.leaves(args) if isinstance(one, Tensor)]
    if len(shapes) < 2:  # they were passed by name
        return 0
    elements = math.prod(_shape(compat.leaves(result)[0]))
    if name in _LEFT_OPERAND:
        return elements * math.prod(shapes[_LEFT_OPERAND[name]][-1:])
    if name in _CONVOLUTIONS:
        return elements * math.prod(shapes[1][1:])
    if name == "einsum":
        return elements * _summed(str(args[0]), shapes)
    return 4 * elements * shapes[0][-1]  # attention's four projections


def graph_work(module: fx.GraphModule) -> int:
    """At the sizes that the graph was compiled for."""

    def example(node: fx.Node) -> Any:
        return node.meta.get("example_value")

    return sum(
        matrix_work(call_name(call), fx.map_arg(call.args, example), example(call))
        for call in calls_in(module.graph)
        if example(call) is not None
    )


def _shape(tensor: Tensor) -> list[int]:
    return list(map(example_size, compat.local(tensor).shape))


def _summed(equation: str, shapes: list[list[int]]) -> int:
    terms, _, kept = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms.split(","), shapes, strict=False):
        first, _, last = term.partition("...")
        sizes |= zip(first, shape, strict=False)
        sizes |= zip(last[::-1], shape[::-1], strict=False)
    return math.prod(size for letter, size in sizes.items() if letter not in kept)
