"""On a GPU, choose the kernel for each product by a kept 8-bit weight.

    y = kept_product(x, codes, scales)      ->      y = product(quantize(x), (codes, scales))

That is done with "matmul" and many rows. Otherwise `kept_product` decodes the weight as it
multiplies. On the CPU it makes that choice in each call, so no guard is needed there.
"""

from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxcast.codegen.gpu.kept import MULTIPLES
from fxcast.codegen.products.hardware import Hardware
from fxcast.codegen.products.kernels import Call, Operand
from fxcast.codegen.products.table import kernel_for
from fxcast.codegen.quant import reference
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import value
from fxcast.passes.matmul.lowering import product, quantize, source_of
from fxcast.passes.runtime.kept_ops import KEPT_PRODUCT, kept_scheme
from fxcast.passes.verdicts import Verdict


def kept_codes(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    for node in graph.find_nodes(op="call_function", target=KEPT_PRODUCT):
        hardware = context.machine.hardware_of(value(node))
        if not hardware.is_gpu:
            continue
        args: Any = node.args
        build, (rows, codes, scales, factors, *rest, hadamard, least) = Builder(node), args
        count = value(rows).numel() // value(rows).shape[-1]
        is_many = least is not None and guard_or_false(count >= max(least, 1))
        if is_many or factors:
            rows = source_of(build, rows, is_stored=False)
        if is_many:
            weight = codes, scales, factors, *rest
            nodes.replace(node, build.inlined(_quantizing, rows, *weight, hadamard, hardware))
        else:
            rows = build.inlined(_prepared, rows, factors, hadamard) if factors else rows
            node.args = rows, codes, scales, None, *rest, False, None
        what = "product in 8 bits" if is_many else "weight decoded in the product"
        decisions.append(decide(node, Verdict.REWRITTEN, what, "its weight is kept as codes"))
    return decisions


def _quantizing(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor | None,
    bias: Tensor,
    columns: int,
    hadamard: bool,
    on: Hardware,
) -> Tensor:
    scheme = kept_scheme(codes.dtype, hadamard)
    a = quantize(x.reshape(-1, x.shape[-1]), False, scheme, MULTIPLES, on, factors)
    b, call = Operand(codes, scales[:, None], scheme, columns), Call(on, x.dtype, True, bias=bias)
    return product(a, b, kernel_for(on, scheme, scheme), call).view(*x.shape[:-1], columns)


def _prepared(x: Tensor, factors: Tensor, hadamard: bool) -> Tensor:
    rows = x * factors
    if hadamard:
        rows = reference.hadamard(reference.padded(rows, [reference.HADAMARD_RUN]))
    return rows.to(x.dtype)
