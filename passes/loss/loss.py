"""Fuse a large head with its loss, so that neither the logits nor their gradient is ever whole.

    logits = linear(x, w).float()
    loss = cross_entropy(logits.view(-1, V), t)     ->      loss = head_loss(x, w, t)

The products are rounded as in eager, and only sums change their order. The steps after the head
stay in the graph without a gradient, and are computed only if something else reads them.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxcast.codegen.formats import dtype_name
from fxcast.passes import compat
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph.calls import add_call, replace_call
from fxcast.passes.graph.effects import Effects
from fxcast.passes.graph.nodes import example, has_a_gradient, tensors_of
from fxcast.passes.graph.origin import call_name, origin_of
from fxcast.passes.graph.subgraphs import calls_in
from fxcast.passes.loss import calls, spelling
from fxcast.passes.loss.returned import return_apart
from fxcast.passes.loss.spelling import Layer, Logits, Loss
from fxcast.passes.verdicts import Verdict
from fxcast.passes.weights.shrunk import ShrunkWeight

FEWEST_LOGITS, FEWEST_CLASSES = 1 << 24, 4096

_DTYPES = torch.bfloat16, torch.float16, torch.float32


def loss(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    for found in filter(None, map(spelling.loss_of, list(graph.nodes))):
        if _is_large(found) and (decision := _try(found, context)):
            decisions.append(decision)
    if decisions and graph.owning_module is not None:
        graph.owning_module.recompile()
    return decisions


def _is_large(found: Loss) -> bool:
    logits = example(found.logits)
    is_wide = logits.dim() > 1 and guard_or_false(logits.shape[found.class_dim] >= FEWEST_CLASSES)
    return is_wide and guard_or_false(logits.numel() >= FEWEST_LOGITS)


def _try(found: Loss, context: Context) -> Decision | None:
    layer = spelling.layer_before(found.logits)
    values = spelling.logits_after(layer) if layer else {}
    logits, rank = values.get(found.logits), example(found.logits).dim()
    is_whole = logits and (logits.is_log or not found.takes_logs)
    if not (layer and logits and is_whole and (logits.class_dim - found.class_dim) % rank == 0):
        if found.sign < 0:  # most calls of `gather` are no loss
            return None
        why: str | None = "a graph break or an unknown step parts its logits from a linear layer"
    else:
        why = _objection(found, layer, context) or _why_needed(found, layer, values)
    if why:
        return decide(found.call, Verdict.DECLINED, "loss not fused with its head", why)
    assert layer
    is_read = bool(_other_readers(found, values))
    why = "the logits' gradient is never whole" if is_read else "the logits are never whole"
    decision = decide(found.call, Verdict.REWRITTEN, "loss fused with its head", why)
    _fuse(found, layer, values, is_read)
    return decision


def _objection(found: Loss, layer: Layer, context: Context) -> str | None:
    result, origin = example(layer.call), origin_of(layer.call)
    labels = [one for one in (found.target, found.class_weights) if one]
    others = [example(one) for one in (*layer.operands, *labels) if one is not layer.weight]
    weight = example(layer.weight)
    if context.options.is_strict:
        return "strict numerics keep each of eager's roundings"
    if origin.codes or origin.format not in ("", dtype_name(result.dtype)):
        return f"the head runs in {origin.format or origin.codes}"
    if result.dtype not in _DTYPES or result.device.type not in ("cpu", "cuda"):
        return f"there is no kernel for {dtype_name(result.dtype)} on {result.device.type}"
    is_shrunk = isinstance(weight, ShrunkWeight) and not weight.requires_grad
    if not all(map(compat.is_plain, others if is_shrunk else [*others, weight])):
        return "an operand is sparse, transformed, or a subclass of Tensor such as DTensor"
    if any(example(one).requires_grad or example(one).device != result.device for one in labels):
        return "its class weights are trained, or its labels are on another device"
    if has_a_gradient(layer.call) != has_a_gradient(found.call):
        return "only its head has a gradient"
    if any(call_name(one) in ("grad", "backward") for one in calls_in(found.call.graph)):
        return "the graph takes gradients itself"
    return context.machine.why_no_kernels(result.device)


def _other_readers(found: Loss, values: dict[fx.Node, Logits]) -> list[tuple[fx.Node, fx.Node]]:
    """Each with what it reads. Asking for a size is no reading."""
    uses = ((user, node) for node in values for user in node.users)
    return [
        (user, node)
        for user, node in uses
        if user not in values and user is not found.call and not _gives_sizes(user)
    ]


def _gives_sizes(call: fx.Node) -> bool:
    return call.target in ("size", "stride", "numel", getattr) and not tensors_of(call)


def _why_needed(found: Loss, layer: Layer, values: dict[fx.Node, Logits]) -> str | None:
    effects = Effects(layer.call.graph, since=layer.call)
    if any(map(effects.is_written, (*values, *layer.operands))):
        return "the graph writes to the logits, or to an operand of the head"
    readers = _other_readers(found, values)
    if readers and not has_a_gradient(layer.call):
        return "the logits are read anyway, and have no gradient"
    if any(user.op != "output" and _passes_a_gradient(user) for user, _ in readers):
        return "another call gives the logits a gradient too"
    returned = [values[node] for node in _returned(readers)]
    if returned[1:] or any(one.slices or one.is_log or one.class_dim != -1 for one in returned):
        return "the graph returns the logits in several forms, or reordered"
    return None


def _passes_a_gradient(call: fx.Node) -> bool:
    """A call that gives no tensor may register a hook."""
    return not tensors_of(call) or any(one.requires_grad for one in tensors_of(call))


def _returned(readers: list[tuple[fx.Node, fx.Node]]) -> list[fx.Node]:
    return [node for user, node in readers if user.op == "output" and has_a_gradient(node)]


def _fuse(found: Loss, layer: Layer, values: dict[fx.Node, Logits], is_read: bool) -> None:
    for node in _returned(_other_readers(found, values)):
        return_apart(node, layer, values[node])
    call, logits = found.call, values[found.logits]
    x, weight, bias = (
        # Gradients may be off for the head, and on again for the loss.
        one if one is None or has_a_gradient(layer.call) else add_call(layer.call, "detach", one)
        for one in (layer.x, layer.weight, layer.bias)
    )
    weight = add_call(layer.call, "t", weight) if layer.is_transposed else weight
    operands = x, weight, bias, example(layer.call).dtype
    chosen = _chosen_rows(call, layer, logits)
    products = replace_call(layer.call, calls.PRODUCTS, *operands)
    labels = chosen, found.target, found.class_weights, found.ignore_index
    how: Any = logits.scale, logits.cap, *labels, found.smoothing, found.reduction
    result = add_call(call, calls.LOSS, *operands, products if is_read else None, *how)
    result = result if found.sign > 0 else add_call(call, "neg", result)
    replace_call(call, "to", result, example(call).dtype)


def _chosen_rows(before: fx.Node, layer: Layer, logits: Logits) -> fx.Node | None:
    """The rows' numbers, which go through the slices that the logits went through."""
    numbers = add_call(before, calls.ROW_NUMBERS, layer.x) if logits.slices else None
    for step in logits.slices:
        like = add_call(before, "narrow", step.args[0], -1, 0, 1)
        numbers = add_call(before, "reshape_as", numbers, like)
        numbers = add_call(before, step.target, numbers, *step.args[1:])
    return numbers
