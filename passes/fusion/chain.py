"""Reads a chain of casts, with the arithmetic between them, out of a graph as a kernel."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxcast.codegen.emit import CONVERTIBLE
from fxcast.codegen.ir import ELEMENT, MAX_LANES, Binary, Constant, Load, Output, Round, Value
from fxcast.passes.autocast.scalars import rounded_operand
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import dtype_of, operand, value
from fxcast.passes.runtime import ops

_OPERATORS: dict[object, str] = {
    aten.add.Tensor: "add",
    aten.mul.Tensor: "mul",
    aten.div.Tensor: "div",
    aten.clamp_min.default: "max",
    aten.clamp_max.default: "min",
    aten.maximum.default: "max",
    aten.minimum.default: "min",
}

# The views that keep every element, so that a cast commutes with them at no extra work.
_RELABELINGS = (aten.permute.default, aten.reshape.default, aten.view.default)

_DTYPES = {format.dtype for format in CONVERTIBLE}

# Keeps the search linear in the size of the graph, and a kernel's values in registers.
_MOST_STEPS = 12


@dataclass
class Chain:
    """`root`, as a kernel's output and the views to apply to that."""

    root: fx.Node
    inputs: list[fx.Node] = field(default_factory=list)
    """The first has the shape of the output."""
    steps: list[fx.Node] = field(default_factory=list)
    """The casts and arithmetic that the kernel computes."""
    views: list[fx.Node] = field(default_factory=list)
    output: Output = field(init=False)

    @property
    def casts(self) -> list[fx.Node]:
        return [step for step in self.steps if nodes.is_cast(step)]

    @property
    def whole_inputs(self) -> list[fx.Node]:
        """The inputs that are not broadcast."""
        return [tensor for tensor in self.inputs if _same_shape(tensor, self.inputs[0])]

    @property
    def has_arithmetic(self) -> bool:
        return len(self.casts) < len(self.steps)

    @property
    def is_reusable(self) -> bool:
        """Whether the result depends only on a cast that may be kept, and is only ever read."""
        return (
            not self.has_arithmetic
            and self.steps[0].target is ops.CACHED_CAST
            and all(reader.target in nodes.MATRIX_OPS for reader in nodes.readers(self.root))
        )


def is_step(node: fx.Node) -> bool:
    """Whether a kernel can compute `node` from its operands."""
    if not (nodes.is_cast(node) or (node.target in _OPERATORS and not node.kwargs)):
        return False
    tensors = [node, *node.all_input_nodes]
    if not all(nodes.is_float(one) and dtype_of(one) in _DTYPES for one in tensors):
        return False
    return (
        all(value(one).device == value(node).device for one in tensors)
        and all(isinstance(one, fx.Node | int | float | torch.dtype) for one in node.args)
        and all(_index_into(one, node) is not None for one in node.all_input_nodes)
        and any(_same_shape(one, node) for one in node.all_input_nodes)
    )


def chain_ending_in(root: fx.Node) -> Chain:
    chain = Chain(root)
    # Views can wait until after the kernel as long as only casts follow them.
    tail: list[fx.Node] = []
    node = root
    while nodes.is_cast(node) and is_step(node) and len(tail) < _MOST_STEPS:
        tail.append(node)
        source = node = operand(node)
        views: list[fx.Node] = []
        while source.target in _RELABELINGS and len(views) < _MOST_STEPS:
            views.append(source)
            source = operand(source)
        if is_step(source):
            node = source
            chain.views[:0] = reversed(views)

    chain.steps += reversed(tail)
    result = _expression(chain, node, node)
    for cast in reversed(tail):
        result = Round(result, dtype_of(cast))
    chain.output = Output(result.value if isinstance(result, Round) else result, dtype_of(root))
    return chain


def _expression(chain: Chain, node: fx.Node, like: fx.Node) -> Value:
    """The value of `node` at each element of `like`, rounded wherever eager rounds."""
    if not (is_step(node) and _same_shape(node, like) and len(chain.steps) < _MOST_STEPS):
        if node not in chain.inputs:
            chain.inputs.append(node)
        return Load(chain.inputs.index(node), _index_into(node, like))
    chain.steps.append(node)
    if nodes.is_cast(node):
        return Round(_expression(chain, operand(node), like), dtype_of(node))
    # Whole tensors first, so that the kernel's first input is one.
    tensors = sorted(node.all_input_nodes, key=lambda one: not _same_shape(one, like))
    values = {one: _expression(chain, one, like) for one in tensors}
    arguments: tuple[Any, ...] = node.args
    operands = [values[one] if isinstance(one, fx.Node) else Constant(one) for one in arguments]
    if (position := rounded_operand(node)) is not None:
        operands[position] = Round(operands[position], dtype_of(node))
    result = Binary(_OPERATORS[node.target], *operands)
    return result if dtype_of(node) == torch.float32 else Round(result, dtype_of(node))


def _same_shape(one: fx.Node, other: fx.Node) -> bool:
    return value(one).dim() == value(other).dim() and statically_known_true(
        sym_eq(tuple(value(one).shape), tuple(value(other).shape))
    )


def _index_into(node: fx.Node, like: fx.Node) -> object:
    """Which element of `node` broadcasts to element `i` of `like`, if a kernel can say that."""
    if _same_shape(node, like):
        return ELEMENT
    small, large = value(node), value(like)
    if statically_known_true(small.numel() == 1):
        return 0
    # One value for each row, such as a scale of shape [rows, 1].
    if small.dim() != large.dim():
        return None
    kept = small.dim()
    while statically_known_true(small.shape[kept - 1] == 1):
        kept -= 1
    row = math.prod(large.shape[kept:])
    same_rows = statically_known_true(sym_eq(tuple(small.shape[:kept]), tuple(large.shape[:kept])))
    fills_vectors = isinstance(row, int) and row > 0 and row % MAX_LANES == 0
    return ELEMENT // row if same_rows and fills_vectors else None
