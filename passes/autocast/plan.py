"""Run the modules that "precision" names in fp32, bf16 or fp16.

Each 16-bit call of such a module gets fp32 operands, under autocast to its format. Its result stays
in fp32 for the next such call, for fp32 code and for the caller. Any other reader gets the dtype
that it was traced with:

    h = linear(x, w)    # "fp32"            with autocast(enabled=False):
    y = linear(h, v)                ->          h = linear(x.float(), w.float())
                                            y = linear(h.to(bf16), v)
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxcast.codegen.formats import dtype_name, format_named
from fxcast.codegen.quant.scheme import SCHEMES, WEIGHT_SCHEMES
from fxcast.passes import compat
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph.effects import Effects, is_view, writes
from fxcast.passes.graph.nodes import tensors_of
from fxcast.passes.graph.origin import call_name, origin_of
from fxcast.passes.graph.subgraphs import graphs_in
from fxcast.passes.verdicts import Verdict

# The dtype of their result is one that the program chose, or that of another argument.
_CONVERSIONS = ("to", "type", "type_as", "half", "bfloat16")


def plan(graph: fx.Graph, context: Context) -> list[Decision]:
    if not context.options.precision:
        return []
    decisions: list[Decision] = []
    effects = Effects(graph)
    for part in graphs_in(graph):
        decisions += _apply(part, effects, is_outermost=part is graph)
        assert part.owning_module is not None
        part.owning_module.recompile()
    return decisions


def mark_wide_inputs(graph: fx.Graph, inputs: Sequence[object]) -> None:
    """DDP splits a graph after it is traced, and an earlier part may hand on wider values."""
    for node, given in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(given, Tensor) and any(one.dtype != given.dtype for one in tensors_of(node)):
            node.meta["fxcast_is_wide"] = True


def _apply(graph: fx.Graph, effects: Effects, is_outermost: bool) -> Iterator[Decision]:
    # In fp32, though traced in 16 bits.
    wide = {node for node in graph.nodes if node.meta.get("fxcast_is_wide")}
    for node in list(graph.nodes):
        is_written = effects.is_written(node)
        dtype = _planned_dtype(node, is_written)
        if dtype and (why := _objection(node, is_written)):
            yield decide(node, Verdict.DECLINED, f"not run in {dtype_name(dtype)}", why)
        elif dtype:
            yield decide(
                node, Verdict.REWRITTEN, f"run in {dtype_name(dtype)}", "'precision' says so"
            )
            wide.update(_run_in(node, dtype, wide, is_written))
            continue
        sources = [one for one in node.all_input_nodes if one in wide]
        # A wide input that is written to must not be copied first, nor must a view of it.
        is_its_memory = (writes(node) or is_view(node)) and any(map(effects.is_written, sources))
        if sources and (is_its_memory or _passes_on(node, is_written)):
            wide.update([node] if any(map(_is_narrow, tensors_of(node))) else [])
        elif not (_takes_fp32(node) or (node.op == "output" and is_outermost)):
            for source in sources:
                with graph.inserting_before(node):
                    node.replace_input_with(source, _converted(source, None))


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 2


def _operands(node: fx.Node) -> list[Tensor]:
    return [tensor for one in node.all_input_nodes for tensor in tensors_of(one)]


def _planned_dtype(node: fx.Node, is_written: bool) -> torch.dtype | None:
    """The format of the call's module, if that changes what the call computes."""
    name = origin_of(node).format if node.op.startswith("call_") else ""
    if not name or name in (*SCHEMES, *WEIGHT_SCHEMES) or compat.only_runs_subgraphs(node):
        return None
    dtype = format_named(name).dtype
    differs = any(_is_narrow(one) and one.dtype != dtype for one in tensors_of(node))
    has_floats = any(one.is_floating_point() for one in _operands(node))
    return dtype if differs and has_floats and not _passes_on(node, is_written) else None


def _objection(node: fx.Node, is_written: bool) -> str | None:
    # A cast to the dtype that a tensor has already returns that tensor.
    is_idle_cast = call_name(node) in _CONVERSIONS and not is_written
    if writes(node) or (is_view(node) and not is_idle_cast):
        return "it writes in place"
    return "it is a custom op, whose dtypes are its own" if compat.custom_op(node) else None


def _passes_on(node: fx.Node, is_written: bool) -> bool:
    """Whether `node` only hands on the values of its first argument, which nothing writes to."""
    if node.target is operator.getitem and not tensors_of(node):
        return True
    names_a_dtype = any(isinstance(one, torch.dtype) for one in (*node.args, *node.kwargs.values()))
    is_plain = not names_a_dtype and call_name(node) not in _CONVERSIONS
    return is_plain and is_view(node) and not is_written


def _takes_fp32(node: fx.Node) -> bool:
    results = tensors_of(node)
    is_plain = not (compat.only_runs_subgraphs(node) or compat.custom_op(node))
    return is_plain and bool(results) and all(one.dtype == torch.float32 for one in results)


def _run_in(
    call: fx.Node, dtype: torch.dtype, wide: set[fx.Node], is_written: bool
) -> list[fx.Node]:
    """Gives the node that now holds the results in fp32, if there is one."""
    graph, device = call.graph, tensors_of(call)[0].device.type
    is_16_bit = dtype != torch.float32
    with graph.inserting_before(call):
        for source in call.all_input_nodes:
            if source not in wide and any(map(_is_narrow, tensors_of(source))):
                call.replace_input_with(source, _converted(source, torch.float32))
        _name_instead(call, dtype)
        arguments = device, dtype if is_16_bit else None, is_16_bit, False
        region = graph.call_function(compat.enter_region, arguments)
    # Readers of a tensor that is written later must all see one and the same tensor.
    with graph.inserting_before(call.next):
        graph.call_function(compat.exit_region, (region,))
        readers = list(call.users)
        result = _converted(call, None if is_written else torch.float32)
    for reader in readers:
        reader.replace_input_with(call, result)
    return [] if is_written else [result]


def _name_instead(call: fx.Node, dtype: torch.dtype) -> None:
    """A call that names its 16-bit dtype, such as `x.half()`, would still round to it."""
    if call.op == "call_method" and call.target in ("half", "bfloat16"):
        call.target, call.args = "to", (*call.args, dtype)
    call.args, call.kwargs = fx.node.map_aggregate(
        (call.args, call.kwargs),
        lambda one: dtype if one is torch.float16 or one is torch.bfloat16 else one,
    )


def _converted(node: fx.Node, dtype: torch.dtype | None) -> fx.Node:
    """`node` with its 16-bit tensors in `dtype`, or as they were traced."""
    graph, example = node.graph, node.meta["example_value"]

    def convert(part: fx.Node, traced: Any) -> fx.Node:
        if not (isinstance(traced, Tensor) and _is_narrow(traced)):
            return part
        return graph.call_method("to", (part, dtype or traced.dtype))

    if isinstance(example, Tensor):
        result = convert(node, example)
    else:
        items = [graph.call_function(operator.getitem, (node, at)) for at in range(len(example))]
        result = graph.call_function(tuple, (list(map(convert, items, example)),))
    result.meta.update(node.meta)
    result.meta.pop("grapharg", None)
    return result
