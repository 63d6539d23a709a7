"""Save large tensors for backward in 8 bits, with a scale for each 128 values.

    forward:  h = gelu(x); save(x)      ->      h = gelu(x); save(*quantize(x))
    backward: dx = dh * gelu'(x)                dx = dh * gelu'(codes * scales)

The forward computes on the unrounded values. Both ends are ATen ops, which Inductor fuses with
their neighbours. A tensor is quantized as it lies in memory, once for all its saved views. The pass
is lossy, and runs only on request.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.codegen.formats import dtype_name
from fxcast.codegen.scaling import BLOCK, CODES, Scaling
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.halves import Halves, Saved
from fxcast.passes.graph.nodes import dtype_of, operand, value
from fxcast.passes.matmul.quantize import quantize
from fxcast.passes.memory.savable import encoded_bytes, from_weights, why_saved_wide
from fxcast.passes.memory.tolerance import needs
from fxcast.passes.runtime import ops
from fxcast.passes.verdicts import Verdict


def saved(halves: Halves, context: Context) -> list[Decision]:
    if not context.options.activations:
        return []
    need_of, weights = needs(halves.backward), from_weights(halves.forward)
    returned = [one for one in halves.results()[: halves.first_saved] if isinstance(one, fx.Node)]
    alive = {*halves.forward.find_nodes(op="placeholder"), *map(nodes.base_of, returned)}
    views: dict[fx.Node, list[Saved]] = defaultdict(list)
    for one in halves.saved():
        views[nodes.base_of(one.result)].append(one)
    decisions = []
    for base, group in views.items():
        if base in alive or not isinstance(value(base), Tensor):
            continue
        each = [need_of[one.input] for one in group]
        name, before = dtype_name(dtype_of(base)), nodes.byte_size(base)
        if why := why_saved_wide(base, each, weights, context):
            decision, after = decide(base, Verdict.SAVED, f"saved in {name}", why), before
        else:
            codes = context.options.activations
            scaling = Scaling(
                CODES[codes], 1, None, keeps_signs=any(one.keeps_signs for one in each)
            )
            _save_codes(halves, base, group, scaling, context)
            decision = decide(
                base, Verdict.SAVED, f"saved in {codes}", f"it was {name}", scaling.dtype
            )
            after = encoded_bytes(base)
        decisions.append(replace(decision, saved_bytes=(before, after)))
    return decisions


def _save_codes(
    halves: Halves, base: fx.Node, group: list[Saved], scaling: Scaling, context: Context
) -> None:
    tensor = value(base)
    traced = sorted(range(tensor.dim()), key=lambda dim: -compat.example_size(tensor.stride(dim)))
    # Around convolutions Inductor lays images out with their channels last, whatever was traced.
    convolutions = halves.forward.find_nodes(op="call_function", target=aten.convolution.default)
    is_image = tensor.dim() == 4 and bool(convolutions)
    order = [0, 2, 3, 1] if is_image else traced
    build = Builder(base.next, like=base)
    # The peak and the codes are computed apart, and must see the same rounding.
    is_exact = tensor.dtype == torch.float32 or nodes.is_rounded(base)
    source = base if is_exact else build(ops.ROUND, base, tensor.dtype)
    in_order = build.contiguous(build.permuted(source, order))
    flat = build(aten.view.default, in_order, [-1])
    is_whole = statically_known_true(tensor.numel() % BLOCK == 0)
    blocks = build(
        aten.view.default, flat if is_whole else build.padded(flat, [BLOCK]), [-1, BLOCK]
    )
    encoded = quantize(build, blocks, scaling, (1, 1), context.machine.hardware_of(tensor))
    shape, (count,) = build.shape(in_order), build.shape(flat)

    handed: dict[fx.Node, fx.Node] = {}

    def over(argument: Any) -> Any:
        def one(node: fx.Node) -> fx.Node:
            if node not in handed:
                handed[node] = halves.hand_over(node)
            return handed[node]

        return fx.map_arg(argument, one)

    codes, scales = over([encoded.codes, encoded.scales])
    build = Builder(min(user for one in group for user in one.input.users), like=base)
    spread = build.contiguous(build(aten.expand.default, scales, [-1, BLOCK]))

    # Each by itself, or Inductor would index the codes by block, and not read them as vectors.
    def unblocked(blocks: fx.Node) -> fx.Node:
        flat = build(aten.view.default, blocks, [-1])
        flat = flat if is_whole else build(aten.slice.Tensor, flat, 0, 0, over(count))
        return build(aten.view.default, flat, over(shape))

    wide = build(aten.mul.Tensor, build.cast(unblocked(codes), torch.float32), unblocked(spread))
    wide = build.cast(wide, tensor.dtype)
    wide = build.contiguous(build.permuted(wide, [*map(order.index, traced)]))
    restored = {base: build.permuted(wide, [*map(traced.index, sorted(traced))])}

    def view_of(node: fx.Node) -> fx.Node:
        if node not in restored:
            assert callable(node.target)
            rest = over(node.args[1:])
            restored[node] = build(node.target, view_of(operand(node)), *rest, **node.kwargs)
        return restored[node]

    for one in group:
        one.input.replace_all_uses_with(view_of(one.result))
        halves.drop(one)
