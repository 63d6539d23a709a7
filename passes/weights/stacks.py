"""Keeps stacked experts as codes, for `grouped_mm` and `bmm`."""

from dataclasses import replace

from torch import fx

from fxcast.codegen.quant.scheme import WEIGHT_SCHEMES
from fxcast.passes.context import Context
from fxcast.passes.graph.calls import add_call
from fxcast.passes.graph.nodes import example
from fxcast.passes.graph.origin import call_name
from fxcast.passes.runtime.kept_ops import STACK_MULTIPLE, by_stack
from fxcast.passes.weights.editor import Editor
from fxcast.passes.weights.linear import Linear, choose_form
from fxcast.passes.weights.sources import Step


def keep_stack(editor: Editor, call: fx.Node, context: Context) -> bool:
    """Whether `call` is a product by a stack that gets codes."""
    if call_name(call).lstrip("_") not in ("grouped_mm", "bmm") or len(call.args) < 2:
        return False
    rows, stack, *rest = call.args
    named = dict(zip(("offs", "bias", "out_dtype"), rest, strict=False)) | dict(call.kwargs)
    ends = named.pop("offs", None)
    if not (isinstance(rows, fx.Node) and isinstance(stack, fx.Node)) or any(named.values()):
        return False
    if not (editor.weights.is_parameter(stack) and example(stack).dim() == 3):
        return False
    count, depth, columns = example(stack).shape
    if columns % STACK_MULTIPLE or example(rows).dim() != (2 if ends else 3):
        return False
    tall = editor.weights.found[stack].then(Step("transpose", (1, 2))).then(Step("flatten", (0, 1)))
    options = context.options
    if options.weights not in WEIGHT_SCHEMES and options.matmul:  # the pass `scaled` takes it
        return False
    # The rows of one expert are few, so they stay in 16 bits.
    without_matmul = replace(context, options=replace(options, matmul=None))
    choice = choose_form(Linear(call, rows, tall, None, (count * columns, depth)), without_matmul)
    if not (scheme := choice.form.scheme) or scheme.hadamard or choice.form.is_centred:
        return False
    codes, scales, *factors = editor.request(call, choice.form, (tall, None), choice.why)
    operands = editor.cast(call, rows, choice.form.dtype), codes, scales, next(iter(factors), None)
    editor.replace(call, add_call(call, by_stack, *operands, ends=ends, columns=columns))
    return True
