"""Keeps the weight of a product of rows and one matrix, however that is spelled."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import fx

from fxcast.codegen.cpu.packed import LONGEST_INT32_SUM
from fxcast.codegen.products.table import why_emulated, why_slow
from fxcast.codegen.quant.scheme import INT4, WEIGHT_SCHEMES, Scheme, scheme_for
from fxcast.passes.context import Context
from fxcast.passes.graph.calls import add_call, linear_operands
from fxcast.passes.graph.nodes import example
from fxcast.passes.graph.origin import origin_of
from fxcast.passes.graph.roles import ROUTER
from fxcast.passes.runtime.kept_ops import KEPT_PRODUCT
from fxcast.passes.weights.coded import HEAD, plus_means
from fxcast.passes.weights.editor import Editor
from fxcast.passes.weights.forms import Matrix
from fxcast.passes.weights.sources import Step, Weight, Weights


@dataclass(frozen=True)
class Linear:
    call: fx.Node
    rows: fx.Node
    matrix: Weight
    """With a row for each output."""
    bias: Weight | None
    shape: tuple[int, ...]


def linear_of(call: fx.Node, weights: Weights) -> Linear | None:
    rows, matrix, bias = linear_operands(call) or (None, None, None)
    if not (isinstance(rows, fx.Node) and isinstance(matrix, fx.Node)):
        return None
    if not weights.is_parameter(matrix) or example(matrix).dim() != 2:
        return None
    found = Linear(call, rows, weights.found[matrix], None, tuple(example(matrix).shape))
    if call.target is not F.linear:
        found = replace(found, matrix=found.matrix.then(Step("t")), shape=found.shape[::-1])
    if bias is None:
        return found
    if not (isinstance(bias, fx.Node) and weights.is_parameter(bias)):
        return None
    is_a_row = example(bias).shape == found.shape[:1]
    return replace(found, bias=weights.found[bias]) if is_a_row else None


@dataclass(frozen=True)
class Choice:
    form: Matrix
    quantizes_from: int | None
    """The number of rows from which they go to 8 bits too."""
    why: str


def choose_form(linear: Linear, context: Context) -> Choice:
    options, origin, result = context.options, origin_of(linear.call), example(linear.call)
    # Beside 8-bit weights and without "matmul", a plan's formats are only those of the weights.
    product = origin.codes if options.matmul or options.weights == "keep" else ""
    name = origin.format or (options.weights if options.weights in WEIGHT_SCHEMES else product)
    why_no_kernels = context.machine.why_no_kernels(result.device)
    has_vectors = context.machine.instruction_set != "portable" and not why_no_kernels
    scheme, least, note = WEIGHT_SCHEMES.get(name), None, ""
    if scheme and origin.is_router:
        scheme, note = None, f"; {ROUTER}"
    elif scheme and why_no_kernels:
        scheme, note = None, f"; it stays in 16 bits, since {why_no_kernels}"
    elif scheme is INT4 and result.is_cpu and not has_vectors:
        scheme, note = None, "; it stays in 16 bits, since int4 would be slower on this CPU"
    elif scheme and origin.is_head and not origin.format:
        scheme, note = HEAD, "; it is the vocabulary head, which takes int8 with centred columns"
    hardware = context.machine.hardware_of(result)
    if scheme and product and scheme is not INT4:
        if why := _why_rows_stay(linear, scheme, product, context):
            note = f"; the rows stay in 16 bits, since {why}"
        else:
            least = (
                hardware.fewest_rows if options.matmul_min_size is None else options.matmul_min_size
            )
            scheme = scheme_for(name)
            note = f"; from {least} rows on, they are {name} too"
    gains = bool(scheme) or (result.dtype == torch.bfloat16 and has_vectors)
    is_centred = bool(scheme and origin.is_head and scheme is not INT4)
    form = Matrix(result.dtype, scheme, gains and not hardware.is_gpu, is_centred)
    layout = "packed for our kernels" if form.is_packed else "a row for each output"
    return Choice(form, least, layout + note)


def _why_rows_stay(linear: Linear, scheme: Scheme, product: str, context: Context) -> str | None:
    if product != scheme.name:
        return f"'matmul' says {product}"
    if min(linear.shape) < (least := context.options.matmul_min_size or 0):
        return f"it has a size below matmul_min_size={least}"
    if scheme.element == torch.int8 and linear.shape[1] > LONGEST_INT32_SUM:
        return "its sums could overflow int32"
    hardware = context.machine.hardware_of(example(linear.call))
    is_by_cost = context.options.matmul_min_size is None
    return why_emulated(hardware, scheme) or (why_slow(hardware, scheme) if is_by_cost else None)


def keep_matrix(editor: Editor, group: list[Linear], choice: Choice) -> None:
    """The products of `group` have the same rows, and become one."""
    first, form = group[0], choice.form
    is_plain = not (form.scheme or form.is_packed)
    if is_plain and all(editor.weights.stored(one.matrix).dtype == form.dtype for one in group):
        editor.decline(first.call, "the library's product reads it as it is")
        return
    beside = f"; {len(group)} weights side by side" if len(group) > 1 else ""
    parts = tuple(part for one in group for part in (one.matrix, one.bias))
    weight, *rest = editor.request(first.call, form, parts, choice.why + beside)
    scales = rest.pop(0) if form.scheme else None
    factors = rest.pop(0) if form.scheme and form.scheme.is_balanced else None
    means = rest.pop(0) if form.is_centred else None
    bias, columns = rest[0] if rest else None, sum(one.shape[0] for one in group)
    rows = editor.cast(first.call, first.rows, form.dtype)
    if is_plain:
        result = add_call(first.call, F.linear, rows, weight, bias)
    else:
        how = columns, bool(form.scheme and form.scheme.hadamard), choice.quantizes_from
        result = add_call(first.call, KEPT_PRODUCT, rows, weight, scales, factors, bias, *how)
    if means:
        result = add_call(first.call, plus_means, result, rows, means)
    start = 0
    for one in group:
        own = result
        if len(group) > 1:
            own = add_call(one.call, "narrow", result, -1, start, one.shape[0])
            own = add_call(one.call, "clone", own, memory_format=torch.contiguous_format)
        editor.replace(one.call, own)
        start += one.shape[0]
