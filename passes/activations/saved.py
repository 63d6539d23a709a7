"""Save large tensors for backward in 8 bits, with a scale for up to 128 values of a row.

    forward:  h = gelu(x); save(x)      ->      h = gelu(x); save(*quantize(x))
    backward: dx = dh * gelu'(x)                dx = dh * gelu'(codes * scales)

The forward computes on the unrounded values. Both ends are ATen ops, which Inductor fuses with
their neighbours. A tensor is quantized once for all its saved views. The pass is lossy, and runs
only on request.
"""

import functools
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor, fx

from fxcast.codegen.formats import dtype_name
from fxcast.codegen.quant.reference import from_codes
from fxcast.codegen.quant.scheme import SCHEMES, Scheme
from fxcast.passes.activations.blocks import Blocks
from fxcast.passes.activations.savable import Savable
from fxcast.passes.activations.saving_costs import why_no_gain
from fxcast.passes.activations.tolerance import FLAT_BELOW, needs
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.halves import Halves, Saved
from fxcast.passes.graph.nodes import dtype_of, operand, value
from fxcast.passes.matmul.lowering import quantize
from fxcast.passes.runtime import ops
from fxcast.passes.verdicts import Verdict


def saved(halves: Halves, context: Context) -> list[Decision]:
    if not context.options.activations:
        return []
    if why := why_no_gain(halves.forward):
        return [Decision(Verdict.DECLINED, "activations saved as they are", why)]
    need_of, savable = needs(halves.backward), Savable(halves.forward, context)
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
        if why := savable.why_wide(base, each):
            decision, after = decide(base, Verdict.SAVED, f"saved in {name}", why), before
        else:
            scheme, blocks = SCHEMES[context.options.activations], savable.blocks(base)
            # Backward needs a small relative error, and plain integers have an absolute one.
            companded = not scheme.element.is_floating_point
            keeps_signs = any(one.keeps_signs for one in each)
            scheme = replace(scheme, companded=companded, keeps_signs=keeps_signs)
            floor = None if any(one.reads_all for one in each) else FLAT_BELOW
            _save_codes(halves, base, group, scheme, blocks, floor, context)
            what, in_memory = f"saved in {scheme.name}", replace(scheme, block=(1, blocks.width))
            decision = decide(base, Verdict.SAVED, what, f"it was {name}", in_memory)
            after = blocks.encoded_bytes
        decisions.append(replace(decision, saved_bytes=(before, after)))
    return decisions


def _save_codes(
    halves: Halves,
    base: fx.Node,
    group: list[Saved],
    scheme: Scheme,
    blocks: Blocks,
    floor: int | None,
    context: Context,
) -> None:
    def encode(x: Tensor) -> tuple[Tensor, Tensor]:
        # The amax and the codes are computed apart, and must see the same rounding.
        x = x if x.dtype == torch.float32 or nodes.is_rounded(base) else ops.ROUND(x, x.dtype)
        x = x if floor is None else x.where(~(x < floor), floor)
        hardware = context.machine.hardware_of(x)
        codes, scales, *_ = quantize(blocks.split(x), False, scheme, (1, 1), hardware)
        return blocks.unpadded(codes), scales

    def decode(codes: Tensor, scales: Tensor) -> Tensor:
        # Each by itself, or Inductor would index the codes by block, and not read them as vectors.
        codes, scales = map(
            blocks.joined, (codes, blocks.unpadded(scales.expand(-1, blocks.width)))
        )
        return blocks.laid_out((from_codes(codes, scheme) * scales).to(dtype_of(base)))

    forward, over = Builder(base.next, like=base), functools.cache(halves.hand_over)
    codes, scales = (over(forward.node_of(one)) for one in forward.traced(encode, base))
    forward.shape(base)
    fx.map_arg([*forward.terms.values()], over)  # `decode` computes its sizes from these
    build = Builder(min(user for one in group for user in one.input.users), like=base)
    restored = {base: build.inlined(decode, codes, scales)}

    def view_of(node: fx.Node) -> fx.Node:
        if node not in restored:
            instead = {one: over(one) for one in node.all_input_nodes[1:]}
            instead[operand(node)] = view_of(operand(node))
            restored[node] = nodes.repeat(node, build.place, instead)
        return restored[node]

    for one in group:
        one.input.replace_all_uses_with(view_of(one.result))
        halves.drop(one)
