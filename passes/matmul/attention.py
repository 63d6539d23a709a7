"""Run attention in our own kernel on the CPU.

It skips the keys that a mask hides, and reads keys that several heads share where they lie:

    k2 = view(clone(expand(unsqueeze(k))))
    y = flash_attention(q, k2, v2, mask)        ->      y = attention(q, k, v, mask)

It computes in fp32 and rounds once, so it is at least as near to the exact result as eager is.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxcast.codegen.cpu.attention import DTYPES
from fxcast.codegen.products.hardware import Has
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import operand, value
from fxcast.passes.runtime.attention_ops import ATTENTION
from fxcast.passes.verdicts import Verdict

_REPEATING = aten.clone.default, aten.expand.default, aten.unsqueeze.default
_RESHAPES = aten.view.default, aten.reshape.default, compat.UNSAFE_VIEW


def attention(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    masks: dict[object, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=compat.CPU_ATTENTION):
        if why := _objection(node, context):
            decisions.append(decide(node, Verdict.DECLINED, "attention left to torch", why))
        else:
            why = "it skips hidden keys, and reads shared ones once"
            decisions.append(decide(node, Verdict.REWRITTEN, "attention in our kernel", why))
            _replace(node, masks)
    graph.eliminate_dead_code() if decisions else None
    return decisions


def _objection(node: fx.Node, context: Context) -> str | None:
    query = value(operand(node))
    if context.options.is_strict:
        return "strict numerics keep torch's own roundings"
    if query.dtype not in DTYPES or not isinstance(query.shape[-1], int):
        return "it is in fp64, or the size of its heads is dynamic"
    if any(user.target is not operator.getitem or user.args[1] for user in node.users):
        return "backward reads its sums"
    has, is_decoding = context.machine.cpu.has, statically_known_true(query.shape[2] == 1)
    if Has.VECTORS not in has:
        return "this CPU has no AVX2"
    if Has.BF16_TILES in has and query.dtype == torch.bfloat16 and not is_decoding:
        return "torch's own kernel uses AMX"
    return context.machine.why_no_kernels(query.device)


def _replace(node: fx.Node, masks: dict[object, fx.Node]) -> None:
    query, key, values = (operand(node, at) for at in range(3))
    shared = [_before_repeating(one) for one in (key, values)]
    if statically_known_true(sym_eq(*(value(one).shape for one in shared))):
        key, values = shared
    mask, scale = compat.argument(node, "attn_mask"), compat.argument(node, "scale")
    if mask and mask.target is aten.where.self:  # torch makes each layer's anew from the same bools
        mask = masks.setdefault((mask.args[0], *map(_spelled, mask.args[1:])), mask)
    scale = 1 / math.sqrt(value(query).shape[-1]) if scale is None else scale
    is_causal = bool(compat.argument(node, "is_causal"))
    result = Builder(node).inlined(_attend, query, key, values, mask, is_causal, scale)
    for user in list(node.users):
        user.replace_all_uses_with(result)


def _attend(query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, *how: Any) -> Tensor:
    mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    return ATTENTION(query, key, values, mask, *how)  # type: ignore[no-any-return]


def _spelled(node: Any) -> object:
    is_constant = node.op == "call_function" and not node.all_input_nodes
    return (node.target, repr(node.args), repr(node.kwargs)) if is_constant else node


def _before_repeating(heads: fx.Node) -> fx.Node:
    """The tensor of which `heads` has each head several times in a row, or else `heads`."""
    if heads.target not in _RESHAPES:
        return heads
    steps = [operand(heads)]
    for op in _REPEATING:
        if steps[-1].target is not op:
            return heads
        steps.append(operand(steps[-1]))
    repeated, source = value(steps[0]).shape, value(steps[-1]).shape
    if len(source) != 4 or len(repeated) != 5 or steps[2].args[1] not in (2, -3):
        return heads
    batch, count, *matrix = source
    expected = (batch, count, repeated[2], *matrix, batch, count * repeated[2], *matrix)
    is_alike = statically_known_true(sym_eq((*repeated, *value(heads).shape), expected))
    return steps[-1] if is_alike else heads
