"""How many multiplications a matrix product takes, be it an op or a call of a Dynamo graph."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from fxcast.debug import compat
from fxcast.passes.compat import example_size
from fxcast.passes.graph.nodes import example
from fxcast.passes.graph.origin import call_name
from fxcast.passes.graph.subgraphs import calls_in

# Which of its tensors has the length of the sums as its last size.
_LEFT_OPERAND = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "_scaled_mm", "_int_mm", "_grouped_mm"), 0),
    **dict.fromkeys(("kept_product", "kept_groups", "head"), 0),
    **dict.fromkeys(("addmm", "baddbmm"), 1),
}
_CONVOLUTIONS = ("convolution", "conv1d", "conv2d", "conv3d")
_ATTENTION = "multi_head_attention_forward", "_native_multi_head_attention"
_ENCODER_LAYER = "_transformer_encoder_layer_fwd"
PRODUCTS = frozenset((*_LEFT_OPERAND, *_CONVOLUTIONS, *_ATTENTION, _ENCODER_LAYER, "einsum"))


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
    if name == _ENCODER_LAYER:
        weights = sum(
            math.prod(one) for one in shapes[1:] if len(one) == 2 and shapes[0][-1] in one
        )
        return elements // shapes[0][-1] * weights
    return 4 * elements * shapes[0][-1]  # attention's four projections


def call_work(call: fx.Node) -> int:
    """Of a call of Dynamo's graph, at the sizes that it was compiled for."""
    if example(call) is None:
        return 0
    return matrix_work(call_name(call), fx.map_arg(call.args, example), example(call))


def graph_work(module: fx.GraphModule) -> int:
    return sum(map(call_work, calls_in(module.graph)))


def _shape(tensor: Tensor) -> list[int]:
    if tensor.is_nested:
        return [tensor.numel() // tensor.size(-1), tensor.size(-1)]
    return list(map(example_size, compat.local(tensor).shape))


def _summed(equation: str, shapes: list[list[int]]) -> int:
    terms, _, kept = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms.split(","), shapes, strict=False):
        first, _, last = term.partition("...")
        sizes |= zip(first, shape, strict=False)
        sizes |= zip(last[::-1], shape[::-1], strict=False)
    return math.prod(size for letter, size in sizes.items() if letter not in kept)
