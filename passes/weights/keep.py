"""In inference, read each weight from a copy that is kept between calls.

The copy is cast, laid out for the device's fastest product, and, if asked for, quantized. It
is a further input of the graph, which `supplier` fills. Products that share their rows become one:

    q = linear(x, wq)                   qk = kept_product(x.to(bf16), kept)
    k = linear(x, wk)       ->          q, k = qk[..., :n], qk[..., n:]

The pass works on Dynamo's graph, so that the new inputs are part of every cache's key.
"""

import warnings
from collections import defaultdict

import torch
from torch import fx

from fxcast.codegen.formats import dtype_name
from fxcast.codegen.quant.scheme import WEIGHT_SCHEMES
from fxcast.passes import compat
from fxcast.passes.autocast.fold import states
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision
from fxcast.passes.graph.autocast_state import ThreadState
from fxcast.passes.graph.effects import only_cast, takes
from fxcast.passes.graph.nodes import example, has_a_gradient, tensors_of
from fxcast.passes.graph.origin import origin_of
from fxcast.passes.verdicts import Verdict
from fxcast.passes.weights import stamps
from fxcast.passes.weights.editor import Editor
from fxcast.passes.weights.filters import convolution_of, keep_filters
from fxcast.passes.weights.forms import PlainCopy
from fxcast.passes.weights.linear import Choice, Linear, choose_form, keep_matrix, linear_of
from fxcast.passes.weights.sources import Weights
from fxcast.passes.weights.stacks import keep_stack


def keep(graph: fx.Graph, context: Context) -> list[Decision]:
    if not context.options.weights:
        return []
    if not (why := _why_not_served(graph)) and (why := stamps.why_unavailable()):
        warnings.warn(f"fxcast: the option 'weights' keeps nothing, since {why}", stacklevel=1)
    if why:
        return [Decision(Verdict.DECLINED, "weights not kept", why)]
    editor = Editor(graph)
    weights = editor.weights
    groups: dict[tuple[Choice, object], list[Linear]] = defaultdict(list)
    for call, state in [pair for pair in states(graph) if _applies_a_weight(pair[0], weights)]:
        dtype = _narrow_dtype(call)
        if compat.only_runs_subgraphs(call):
            editor.decline(call, "it is read inside a subgraph, such as a checkpoint's")
        elif dtype is None:
            continue
        elif why := _objection(call, dtype, weights, context.options.weights):
            editor.decline(call, why)
        elif linear := linear_of(call, weights):
            choice = choose_form(linear, context)
            groups[choice, _what_to_share(linear, weights)].append(linear)
        elif convolution := convolution_of(call, weights):
            keep_filters(editor, call, convolution, context)
        elif not keep_stack(editor, call, context):
            _keep_casts(editor, call, state, dtype, context)
    for (choice, _), group in groups.items():
        keep_matrix(editor, group, choice)
    return editor.finish()


def _why_not_served(graph: fx.Graph) -> str | None:
    """A copy has no derivative, and its products have no rules for a transform."""
    calls = [node for node in graph.nodes if node.op != "placeholder"]
    if any(map(has_a_gradient, calls)):
        return "this graph trains"
    tensors = [one for node in graph.nodes for one in tensors_of(node)]
    if any(map(compat.makes_a_dual, calls)) or any(map(compat.is_transformed, tensors)):
        return "this graph has forward-mode tangents, or a transform of torch.func"
    return None


def _applies_a_weight(call: fx.Node, weights: Weights) -> bool:
    matrices = (one for one in weights.parameters_of(call) if example(one).dim() > 1)
    return call not in weights.found and any(matrices)


def _narrow_dtype(call: fx.Node) -> torch.dtype | None:
    dtypes = [one.dtype for one in tensors_of(call) if one.is_floating_point()]
    return next((one for one in dtypes if one.itemsize == 2), None)


def _objection(call: fx.Node, dtype: torch.dtype, weights: Weights, asked: str) -> str | None:
    origin = origin_of(call)
    format = origin.format or (origin.codes if asked == "keep" else "")
    if format and format not in (*WEIGHT_SCHEMES, dtype_name(dtype)):
        return f"{'precision' if origin.format else 'matmul'!r} says {format}"
    if not all(compat.is_plain(one) for node in call.all_input_nodes for one in tensors_of(node)):
        return "an operand is sparse, or a subclass of Tensor such as DTensor"
    return next(filter(None, map(weights.objection, weights.parameters_of(call))), None)


def _what_to_share(linear: Linear, weights: Weights) -> object:
    """Products become one only within one module: an adapter's comes and goes."""
    if weights.effects.is_written(linear.rows):
        return linear.call
    return linear.rows, origin_of(linear.call).module.rpartition(".")[0]


def _keep_casts(
    editor: Editor, call: fx.Node, state: ThreadState, dtype: torch.dtype, context: Context
) -> None:
    """Any other call gets plain copies of the weights that it reads only as cast."""
    weights, cast_by_the_call = editor.weights, only_cast(call, state, dtype)
    narrowed = [one for one in weights.parameters_of(call) if one in cast_by_the_call]
    if narrowed and not takes(call, state, narrowed, dtype):
        editor.decline(call, "its call compares the operands' dtypes before autocast casts them")
        return
    for node in weights.parameters_of(call):
        is_cast = node in cast_by_the_call or example(node).dtype == dtype
        if is_cast and weights.stored(weights.found[node]).dtype != dtype:
            why = "cast once"
            if context.options.weights in WEIGHT_SCHEMES and example(node).dim() > 1:
                why += "; only products of matrices read quantized weights"
            (copy,) = editor.request(call, PlainCopy(dtype), (weights.found[node],), why)
            call.replace_input_with(node, copy)
