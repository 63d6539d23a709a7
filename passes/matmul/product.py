"""Fuse the cast of a weight into the matrix product that reads it, on the CPU.

Casting a weight into memory and reading it back moves twice the bytes of reading it once. The op
`product` rounds the weight as it goes: in registers for a few rows, and panel by panel in the cache
for more. It sums in fp32, and the result is rounded once, as in `widen`:

    w16 = cast(w, bf16)
    y = addmm(b, x, permute(w16))    ->     y = round_to(product(x, w, transposed) + b, bf16)

With many rows, a CPU's own 16-bit matrix instructions are faster, and the pass declines.
"""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen import launch
from fxcast.codegen.cpu.gemm import FEW_ROWS
from fxcast.codegen.ir import cast_kernel
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import dtype_of, operand, value
from fxcast.passes.matmul.widen import in_fp32
from fxcast.passes.runtime import ops
from fxcast.passes.verdicts import Verdict

_16_BIT = (torch.bfloat16, torch.float16)

# Below these sizes of the weight, calling the op costs more than the traffic that it saves.
_SMALLEST_FOR_FEW_ROWS = 1 << 14
_SMALLEST_FOR_PANELS = 1 << 18


def product(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    escaping = set(filter(nodes.escapes, nodes.casts(graph)))
    for node in list(graph.nodes):
        is_plain_product = node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs
        if is_plain_product and value(node).is_cpu and dtype_of(node) in _16_BIT:
            decisions += _fuse_weight(node, dtype_of(node) in context.machine.emulated, escaping)
    return decisions


def _fuse_weight(node: fx.Node, is_emulated: bool, escaping: set[fx.Node]) -> list[Decision]:
    weight, transposed, cast = _trace_weight(operand(node, -1), escaping)
    # In training the cast is saved for backward, and the product reads that copy.
    stored = nodes.base_of(operand(weight)) if nodes.is_cast(weight) else weight
    if stored.op != "placeholder" or not _gains(node, is_emulated):
        return []
    if dtype_of(weight) not in (torch.float32, *_16_BIT) or not nodes.is_dense(value(weight)):
        return []
    kernel = cast_kernel(dtype_of(weight), dtype_of(node), torch.float32)
    if reason := launch.unsupported(kernel, "cpu"):
        return [decide(node, Verdict.DECLINED, "not fused with its weight", reason)]

    decisions = [
        decide(node, Verdict.REWRITTEN, "widened", "its 16-bit weight is converted as it is read")
    ]
    if cast:
        decisions.append(decide(cast, Verdict.FUSED, "fused", "into the product that reads it"))
    reusable = cast is not None and cast.target is ops.CACHED_CAST
    rows = in_fp32(node, -2)
    result = nodes.insert(node, ops.PRODUCT, rows, weight, transposed, dtype_of(node), reusable)
    if node.target is aten.addmm.default:
        result = nodes.insert(node, aten.add.Tensor, result, in_fp32(node, 0))
    nodes.replace(node, nodes.insert(node, ops.ROUND, result, dtype_of(node)))
    return decisions


def _trace_weight(node: fx.Node, escaping: set[fx.Node]) -> tuple[fx.Node, bool, fx.Node | None]:
    """The matrix behind `node`, whether it is transposed, and the cast on the way, if any."""
    transposed, cast = False, None
    for _ in range(nodes.MOST_VIEWS):
        if node.target is aten.permute.default:
            transposed ^= node.args[1] not in ([0, 1], [-2, -1])
        elif cast is None and nodes.is_cast(node) and node not in escaping:
            cast = node
        else:
            break
        node = operand(node)
    return node, transposed, cast


def _gains(node: fx.Node, is_emulated: bool) -> bool:
    rows, size = value(node).shape[0], value(operand(node, -1)).numel()
    if statically_known_true(rows <= FEW_ROWS):
        return not statically_known_true(size < _SMALLEST_FOR_FEW_ROWS)
    return is_emulated and not statically_known_true(size < _SMALLEST_FOR_PANELS)
