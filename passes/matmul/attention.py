"""Run attention in our own kernel on the CPU, forward and backward.

    y, sums = flash_attention(q, k, v, mask)    ->      y, sums = attention_with_sums(q, k, v, mask)

The kernel skips the keys that a mask hides. It rounds no more than eager's does, so it is as near
to the exact result. Its sums are torch's, so each half may be left to torch.
"""

import functools
import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from fxcast.codegen.cpu.attention import DTYPES
from fxcast.codegen.products.hardware import Has
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import value
from fxcast.passes.runtime.attention_ops import ATTENTION, ATTENTION_BACKWARD, ATTENTION_WITH_SUMS
from fxcast.passes.verdicts import Verdict


def attention(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    masks: dict[object, fx.Node] = {}
    for node in list(graph.nodes):
        if node.target not in (compat.CPU_ATTENTION, compat.CPU_ATTENTION_BACKWARD):
            continue
        if why := _objection(node, context):
            decisions.append(decide(node, Verdict.DECLINED, "attention left to torch", why))
        else:
            why = "it skips the keys that are hidden"
            decisions.append(decide(node, Verdict.REWRITTEN, "attention in our kernel", why))
            _replace(node, masks)
    return decisions


def _objection(node: fx.Node, context: Context) -> str | None:
    query, has = value(compat.argument(node, "query")), context.machine.cpu.has
    if context.options.is_strict:
        return "strict numerics keep torch's own roundings"
    if query.dtype not in DTYPES or not isinstance(query.shape[-1], int):
        return "it is in fp64, or the size of its heads is dynamic"
    key, values = (value(compat.argument(node, one)).shape for one in ("key", "value"))
    if not guard_or_false(sym_eq((*key, key[0], key[3]), (*values, *query.shape[::3]))):
        return "its operands' sizes do not match"
    if Has.VECTORS not in has:
        return "this CPU has no AVX2"
    is_decoding = statically_known_true(query.shape[2] == 1)
    if Has.BF16_TILES in has and query.dtype == torch.bfloat16 and not is_decoding:
        return "torch's own kernel uses AMX"
    return context.machine.why_no_kernels(query.device)


def _replace(node: fx.Node, masks: dict[object, fx.Node]) -> None:
    given, build = functools.partial(compat.argument, node), Builder(node)
    heads, mask, scale = (
        [*map(given, ("query", "key", "value"))],
        given("attn_mask"),
        given("scale"),
    )
    if mask and mask.target is aten.where.self:  # torch makes each layer's anew from the same bools
        mask = masks.setdefault((mask.args[0], *map(_spelled, mask.args[1:])), mask)
    shape = [*build.shape(heads[0])[:3], build.shape(heads[1])[2]] if mask else None
    operands = *heads, mask and build(aten.expand.default, mask, shape)
    scale = 1 / math.sqrt(value(heads[0]).shape[-1]) if scale is None else scale
    how = bool(given("is_causal")), scale
    if node.target is compat.CPU_ATTENTION_BACKWARD:
        results = given("out"), given("logsumexp")
        nodes.replace(node, build(ATTENTION_BACKWARD, given("grad_out"), *operands, *results, *how))
    elif any(user.args[1] and user.users for user in node.users):
        nodes.replace(node, build(ATTENTION_WITH_SUMS, *operands, *how))
    else:
        for user in list(node.users):
            nodes.replace(user, build(ATTENTION, *operands, *how))
        node.graph.erase_node(node)


def _spelled(node: Any) -> object:
    is_constant = node.op == "call_function" and not node.all_input_nodes
    return (node.target, repr(node.args), repr(node.kwargs)) if is_constant else node
