"""For strict numerics, round the scalar operand of 16-bit arithmetic exactly where eager does.

A number or a tensor of no dimensions does not widen an op. Eager rounds it to the op's dtype in
some kernels, and keeps it in fp32 in others: on a CPU, `x * scale` survives a scale that fp16
cannot hold, and `scale * x` does not. This pass asks eager which it is, and writes that out:

    y = add(fp16_x, scale)      ->      y = add(fp16_x, round_to(scale, fp16))
    y = mul(fp16_x, scale)      ->      y = round_to(mul(cast(fp16_x, fp32), scale), fp16)

With the default numerics, Inductor may keep any scalar in fp32.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from fxcast.codegen.formats import is_exact
from fxcast.passes import compat, nodes, ops
from fxcast.passes.compat import aten
from fxcast.passes.decision import Decision, decide
from fxcast.passes.nodes import dtype_of, value

_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div)

# Neither 16-bit dtype holds it.
_PROBE = 1.2371


def scalars(graph: fx.Graph) -> list[Decision]:
    decisions = []
    for node in list(graph.nodes):
        if (position := rounded_operand(node)) is not None:
            decisions.append(decide(node, "scalar rounded", "eager rounds it before the op"))
            _round_scalar(node, position)
        elif _inexact_operand(node) is not None:
            decisions.append(decide(node, "scalar kept", "eager reads it in fp32"))
            _compute_in_fp32(node)
    return decisions


def rounded_operand(node: fx.Node) -> int | None:
    """Which argument of `node` is a scalar that eager rounds before it computes, if any."""
    position = _inexact_operand(node)
    if position is None:
        return None
    scalar, result = node.args[position], value(node)
    home = value(scalar).device if isinstance(scalar, fx.Node) else None
    rounds = _eager_rounds(node.target, position, result.dtype, result.device, home)
    return position if rounds else None


def _inexact_operand(node: fx.Node) -> int | None:
    if _is_16_bit_arithmetic(node):
        for position, other in ((0, 1), (1, 0)):
            if _would_round(node.args[position], dtype_of(node)) and nodes.is_float(
                node.args[other]
            ):
                return position
    return None


def _is_16_bit_arithmetic(node: fx.Node) -> bool:
    """A step of another op's decomposition does not count: eager never rounds its constants."""
    return (
        getattr(node.target, "overloadpacket", None) in _ARITHMETIC
        and len(node.args) == 2
        and not node.kwargs
        and nodes.is_float(node)
        and dtype_of(node).itemsize == 2
        and compat.eager_op_name(node) in ("add", "sub", "rsub", "mul", "div")
    )


def _would_round(argument: object, dtype: torch.dtype) -> bool:
    """Whether `argument` is a scalar that `dtype` may not hold."""
    if isinstance(argument, int | float):
        return argument == argument and _rounded(argument, dtype) != argument
    tensor = value(argument) if isinstance(argument, fx.Node) else None
    return isinstance(tensor, Tensor) and tensor.dim() == 0 and not is_exact(tensor.dtype, dtype)


def _rounded(number: float, dtype: torch.dtype) -> float:
    with compat.for_real():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


@functools.cache
def _eager_rounds(
    op: Any, position: int, dtype: torch.dtype, device: torch.device, home: torch.device | None
) -> bool:
    """Whether rounding the scalar first changes no result. `home` is its device, if it has one."""
    if device.type == "meta" or (device.type == "cuda" and not torch.cuda.is_available()):
        return False  # no kernel can be asked, and none will run

    def results(number: float) -> Tensor:
        scalar = number if home is None else torch.tensor(number, dtype=torch.float32, device=home)
        operands: list[Any] = [torch.linspace(-3, 3, 256, dtype=dtype, device=device)]
        operands.insert(position, scalar)
        result: Tensor = op(*operands)
        return result

    with compat.for_real():
        return torch.equal(results(_PROBE), results(_rounded(_PROBE, dtype)))


def _round_scalar(node: fx.Node, position: int) -> None:
    scalar: Any = node.args[position]
    if isinstance(scalar, fx.Node):
        node.update_arg(position, nodes.insert(node, ops.ROUND, scalar, dtype_of(node)))
    else:
        node.update_arg(position, _rounded(scalar, dtype_of(node)))


def _compute_in_fp32(node: fx.Node) -> None:
    def widened(tensor: fx.Node) -> fx.Node:
        if dtype_of(tensor) == torch.float32:
            return tensor
        return nodes.insert(node, compat.CONVERT, tensor, torch.float32)

    assert callable(node.target)
    result = nodes.insert(node, node.target, *fx.map_arg(node.args, widened))
    nodes.replace(node, nodes.insert(node, ops.ROUND, result, dtype_of(node)))
