"""Which tensors may be saved for backward in 8 bits, and what they then take."""

import torch
from torch import Tensor, fx

from fxcast.codegen.scaling import BLOCK, CODES
from fxcast.passes import compat
from fxcast.passes.context import Context
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import operand, value
from fxcast.passes.graph.origin import origin_of
from fxcast.passes.memory.tolerance import Need

_FEWEST_ELEMENTS = 1 << 14

# Their gradients are computed from how far a value is from 1.
_SATURATING = ("sigmoid", "tanh", "softmax")


def encoded_bytes(node: fx.Node) -> int:
    blocks = -(-nodes.elements(node) // BLOCK)
    return blocks * (BLOCK + torch.float32.itemsize)


def from_weights(graph: fx.Graph) -> set[fx.Node]:
    """What is computed from parameters, buffers and constants alone."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            # The inputs of a nested region have no known origin.
            is_weight = compat.is_parameter(node) or compat.input_position(node) is None
            is_weight = is_weight or not isinstance(value(node), Tensor)
        else:
            is_weight = found.issuperset(node.all_input_nodes)
        if is_weight:
            found.add(node)
    return found


def why_saved_wide(
    base: fx.Node, each: list[Need], weights: set[fx.Node], context: Context
) -> str | None:
    tensor, hardware = value(base), context.machine.hardware_of(value(base))
    if not tensor.is_floating_point() or tensor.itemsize not in (2, 4):
        return "only tensors of 16 or 32 bits are converted, and only floats"
    if nodes.elements(base) < _FEWEST_ELEMENTS:
        return "it is small, or its size depends on the data"
    if base in weights:
        return "it is a weight, or is computed from weights alone"
    if (format := origin_of(base).format) and format not in CODES:
        return f"'precision' says {format}"
    if why := next((one.why_exact for one in each if one.why_exact), None):
        return why
    computed_by = compat.eager_op_name(
        nodes.base_of(operand(base)) if nodes.is_cast(base) else base
    )
    if any(name in computed_by for name in _SATURATING):
        return "its gradient is computed from its distance to 1"
    reads_e4m3 = not hardware.is_gpu or CODES["e4m3"] in hardware.formats
    if context.options.activations == "e4m3" and not reads_e4m3:
        return f"Inductor cannot read e4m3 on {hardware.name}; use int8"
    return None if nodes.is_dense(tensor) else "it has gaps or repeats"
