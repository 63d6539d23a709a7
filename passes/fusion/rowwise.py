"""Reads the pointwise ops that give a matrix out of a graph, as a kernel for one of its rows.

An input then is the whole matrix, a value for each row or column, or one value. The kernel rounds
at each cast and at its result. Between those it stays in fp32, as Inductor's own would.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen.cpu.rows import MOST_INPUTS
from fxcast.codegen.ir import ELEMENT, Binary, Constant, Kernel, Load, Output, Round, Unary, Value
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import dtype_of, operand, value

RESHAPES = aten.view.default, aten.reshape.default, compat.UNSAFE_VIEW

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_MOST_STEPS = 24
_ONE = Constant(1)


def _binary(name: str) -> Callable[[Value, Value], Value]:
    return lambda left, right: Binary(name, left, right)


_RULES: dict[object, Callable[..., Value]] = {
    **{
        getattr(getattr(aten, name), overload): _binary(name)
        for name in ("add", "sub", "mul", "div")
        for overload in ("Tensor", "Scalar")
    },
    aten.neg.default: lambda x: Unary("neg", x),
    aten.exp.default: lambda x: Unary("exp", x),
    aten.relu.default: lambda x: Binary("max", x, Constant(0)),
    aten.reciprocal.default: lambda x: Binary("div", _ONE, x),
    aten.sigmoid.default: lambda x: Binary(
        "div", _ONE, Binary("add", _ONE, Unary("exp", Unary("neg", x)))
    ),
    aten.pow.Tensor_Scalar: lambda x, power: x if power == _ONE else Binary("mul", x, x),
}


@dataclass
class Rowwise:
    roots: tuple[fx.Node, ...]
    """What the kernel computes. The last dimension of each is the columns."""
    inputs: dict[tuple[fx.Node, bool, bool], int] = field(default_factory=dict)
    """Each with whether it differs from row to row and from column to column, and its number."""
    steps: set[fx.Node] = field(default_factory=set)
    kernel: Kernel = field(init=False)

    @property
    def wholes(self) -> set[fx.Node]:
        return {node for node, down, across in self.inputs if down and across}

    def operands(self, build: Builder, matrix: fx.Node, own: fx.Node | None = None) -> list[Any]:
        """The inputs as matrices, for a result like `matrix`. `own` is left out."""
        rows, columns = build.shape(matrix)
        shapes = (
            ([rows if down else 1, columns if across else 1], node)
            for node, down, across in self.inputs
        )
        return [
            None if node is own else build(aten.reshape.default, node, shape)
            for shape, node in shapes
        ]


def before_reshapes(node: fx.Node) -> fx.Node:
    while node.target in RESHAPES and _is_like(operand(node), node):
        node = operand(node)
    return node


def is_step(node: fx.Node) -> bool:
    if not (nodes.is_cast(node) or node.target in _RULES) or node.kwargs:
        return False
    if node.target is aten.pow.Tensor_Scalar and node.args[1] not in (1, 2):
        return False
    tensors = node, *node.all_input_nodes
    return (
        all(nodes.is_float(one) and dtype_of(one) in _DTYPES for one in tensors)
        and all(value(one).device == value(node).device for one in tensors)
        and all(isinstance(one, fx.Node | int | float | torch.dtype) for one in node.args)
        and all(_extent(one, node) for one in node.all_input_nodes)
    )


def is_stored(node: fx.Node) -> bool:
    """Whether it is written to memory in any case, or as a residual sum had best be."""
    is_sum = node.target is aten.add.Tensor and len(list(nodes.readers(node))) > 1
    is_sum = is_sum and sum(_is_like(one, node) for one in node.all_input_nodes) == 2
    return is_sum or nodes.is_opaque(nodes.base_of(node)) or nodes.escapes(node)


def hoist(needed: Iterable[Any], place: fx.Node) -> bool:
    """Moves the nodes among `needed` before `place`, with what they read, unless that is unsafe."""
    later: set[fx.Node] = set()
    pending = [one for one in needed if isinstance(one, fx.Node)]
    while pending:
        if (node := pending.pop()) >= place and node not in later:
            later.add(node)
            pending += node.all_input_nodes
    if place in later or any(
        x.is_impure() or compat.functional_collective(x.target) for x in later
    ):
        return False
    for node in sorted(later):
        place.prepend(node)
    return True


def rowwise(*roots: fx.Node) -> Rowwise | None:
    """None if a kernel would have nothing to do, or would need a matrix written for it."""
    for root in roots:
        is_a_matrix = is_step(root) and value(root).dim() and _is_like(root, roots[0])
        if not (is_a_matrix and nodes.is_contiguous(value(root))):
            return None
    found = Rowwise(roots)
    wholes = _collect(found)
    is_small = len(found.steps) <= _MOST_STEPS and len(found.inputs) + len(wholes) <= MOST_INPUTS
    if not (is_small and wholes and all(map(is_stored, wholes))):
        return None
    keys = [*((one, True, True) for one in wholes), *found.inputs]
    found.inputs = {key: number for number, key in enumerate(keys)}
    known: dict[fx.Node, Value] = {}
    outputs = []
    for root in roots:
        result = _step_value(found, root, known)
        if isinstance(result, Round) and result.dtype == dtype_of(root):
            result = result.value
        outputs.append(Output(result, dtype_of(root)))
    found.kernel = Kernel(tuple(dtype_of(node) for node, *_ in found.inputs), tuple(outputs))
    return found


def _collect(found: Rowwise) -> list[fx.Node]:
    """Finds the steps and the small inputs, and gives the whole ones."""
    wholes: dict[fx.Node, None] = {}
    pending = list(found.roots)
    while pending and len(found.steps) <= _MOST_STEPS:
        found.steps.add(step := pending.pop())
        for key in (_source(one, step) for one in step.all_input_nodes):
            node, down, across = key
            if not (down and across):
                found.inputs[key] = 0
            elif not is_step(node) or is_stored(node):
                wholes[node] = None
            elif node not in found.steps:
                pending.append(node)
    return list(wholes)


def _step_value(found: Rowwise, step: fx.Node, known: dict[fx.Node, Value]) -> Value:
    def of(argument: Any) -> Value:
        if not isinstance(argument, fx.Node):
            return Constant(argument)
        if (key := _source(argument, step)) in found.inputs:
            return Load(found.inputs[key], ELEMENT if key[2] else 0)
        return known.get(key[0]) or _step_value(found, key[0], known)

    if nodes.widens(step):
        known[step] = of(step.args[0])
    elif nodes.is_cast(step):
        known[step] = Round(of(step.args[0]), dtype_of(step))
    else:
        known[step] = _RULES[step.target](*map(of, step.args))
    return known[step]


def _source(node: fx.Node, user: fx.Node) -> tuple[fx.Node, bool, bool]:
    if node.target is aten.expand.default and _extent(operand(node), user):
        node = operand(node)
    down, across = _extent(node, user) or (True, True)
    return before_reshapes(node) if down and across else node, down, across


def _extent(node: fx.Node, user: fx.Node) -> tuple[bool, bool] | None:
    """Whether an operand differs by row and by column. None if it is broadcast in another way."""
    shape, whole = value(node).shape, value(user).shape
    if nodes.same_sizes(shape, whole):
        return True, True
    if nodes.same_sizes(shape, (*whole[:-1], 1)):
        return True, False
    if statically_known_true(math.prod(shape[:-1]) == 1):
        is_a_row = nodes.same_sizes(shape[-1:], whole[-1:])
        return (
            (False, is_a_row) if is_a_row or statically_known_true(math.prod(shape) == 1) else None
        )
    return None


def _is_like(one: fx.Node, other: fx.Node) -> bool:
    """Whether both are the same matrix, apart from how their rows are grouped."""
    first, second = value(one), value(other)
    sizes = [(*x.shape[-1:], x.numel()) for x in (first, second) if isinstance(x, torch.Tensor)]
    return len(sizes) == 2 and nodes.same_sizes(*sizes)
