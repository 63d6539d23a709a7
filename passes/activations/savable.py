"""Which tensors may be saved for backward in 8 bits, and what they then take."""

import functools

from torch import fx

from fxcast.codegen.products.hardware import Has
from fxcast.codegen.quant.scheme import SCHEMES, WEIGHT_SCHEMES
from fxcast.passes import compat
from fxcast.passes.activations.blocks import Blocks
from fxcast.passes.activations.roles import exact_by_role
from fxcast.passes.activations.tolerance import DERIVATIVES, Need
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import operand, value
from fxcast.passes.graph.origin import origin_of
from fxcast.passes.graph.roles import from_weights

_FEWEST_ELEMENTS, _SHORTEST_ROW = 1 << 14, 8

# Their gradients are computed from how far a value is from 1.
_SATURATING = {
    *(aten.sigmoid, aten.log_sigmoid_forward, aten.tanh, *compat.SOFTMAXES, compat.LOG_SOFTMAX),
    *(aten.sigmoid_backward, aten.log_sigmoid_backward, aten.tanh_backward),
    *compat.SOFTMAX_GRADIENTS,
}


class Savable:
    """The judge for the values of one forward, which may be part of a joint graph."""

    def __init__(self, graph: fx.Graph, context: Context) -> None:
        self._context, self.weights = context, from_weights(graph)
        self._exact = exact_by_role(graph, self.weights)
        self.blocks = functools.cache(lambda base: Blocks.of(base, self.weights))

    def why_wide(self, base: fx.Node, each: list[Need]) -> str | None:
        tensor = value(base)
        if not tensor.is_floating_point() or tensor.itemsize not in (2, 4):
            return "only tensors of 16 or 32 bits are converted, and only floats"
        if nodes.elements(base) < _FEWEST_ELEMENTS:
            return "it is small, or its size depends on the data"
        if base in self.weights:
            return "it is a weight, or is computed from weights alone"
        if (format := origin_of(base).format) and format not in (*SCHEMES, *WEIGHT_SCHEMES):
            return f"'precision' says {format}"
        if why := next((one.why_exact for one in each if one.why_exact), self._exact.get(base)):
            return why
        uncast = nodes.base_of(operand(base)) if nodes.is_cast(base) else base
        if compat.eager_op(uncast) in _SATURATING:
            return "its gradient is computed from its distance to 1"
        if compat.eager_op(uncast) in (*DERIVATIVES, aten.hardswish_backward):
            return "it is a part of an activation's derivative, which grows where that is flat"
        hardware = self._context.machine.hardware_of(tensor)
        reads_e4m3 = not hardware.is_gpu or Has.FP8 in hardware.has
        if self._context.options.activations == "e4m3" and not reads_e4m3:
            return f"Inductor cannot read e4m3 on {hardware.name}; use int8"
        if not nodes.is_dense(tensor):
            return "it has gaps or repeats"
        is_short = compat.example_size(self.blocks(base).length) < _SHORTEST_ROW
        return "its rows are too short to gain, with a scale for each" if is_short else None
