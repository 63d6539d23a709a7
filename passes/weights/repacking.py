"""Quantize a weight once for each optimizer step, however many micro-batches read it.

    codes, scales = pack(weight)    ->      codes, scales = pack_weight(weight)

The codes are kept only once a weight was seen twice between two steps. So a run without gradient
accumulation holds no more memory.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxcast.codegen.custom_ops import define
from fxcast.codegen.products.kernels import PACK, SURVEY
from fxcast.passes import compat
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import operand
from fxcast.passes.graph.roles import is_weight_input
from fxcast.passes.runtime.ops import lower_as_read_only
from fxcast.passes.verdicts import Verdict
from fxcast.passes.weights import stamps
from fxcast.passes.weights.cached_casts import optimizer_steps
from fxcast.passes.weights.store import STORE


def mark_weights(graph: fx.Graph, context: Context) -> list[Decision]:
    """Only the joint graph knows which inputs are parameters, and whether it trains."""
    if any(map(nodes.is_backward, graph.nodes)):
        for node in (one for one in graph.nodes if one.target in (PACK, SURVEY)):
            weight = operand(node)
            node.meta[_MARK] = weight.op == "placeholder" and is_weight_input(weight)
    return []


def repacking(graph: fx.Graph, context: Context) -> list[Decision]:
    marked = [one for one in graph.nodes if one.meta.get(_MARK) and one.target in (PACK, SURVEY)]
    if not marked or stamps.why_unavailable():
        return []
    decisions = []
    for node in marked:
        # Backward may write to what is saved for it.
        if node.target is SURVEY or not any(map(nodes.escapes, node.users)):
            op = PACK_WEIGHT if node.target is PACK else SURVEY_WEIGHT
            if op is PACK_WEIGHT:
                why = "while micro-batches read the same weight"
                decisions.append(decide(node, Verdict.REWRITTEN, "codes reused", why))
            nodes.replace(node, nodes.insert(node, op, *node.args))
    return decisions


def _reusing(
    make: Callable[[Tensor], Sequence[Tensor]], weight: Tensor, kind: Hashable, factors: Any = None
) -> Sequence[Tensor]:
    # Without an optimizer of torch's, or in shared memory, it may be written from outside torch.
    if not (steps := optimizer_steps()) or weight.is_shared():
        return make(weight)
    with STORE.lock:
        copy, stamp = STORE.copy_of([weight], kind), (steps, stamps.stamp([weight]))
        is_same = copy.stamp == stamp
        if is_same and copy.tensors and (factors is None or torch.equal(factors, copy.tensors[2])):
            copy.was_reused = True
            return copy.tensors[:2]
        keeps, copy.tensors = is_same or copy.was_reused, []
        made = make(stamps.alias(weight))
        copy.stamp, copy.was_reused = stamp, is_same
        if keeps:
            copy.tensors = [*made] if factors is None else [*made, factors.clone()]
        return made


def _pack(weight: Tensor, transposed: bool, factors: Tensor | None, *how: bool) -> Any:
    kind = "pack", transposed, factors is None, how
    return tuple(_reusing(lambda one: PACK(one, transposed, factors, *how), weight, kind, factors))


def _survey(weight: Tensor, transposed: bool) -> Any:
    made = _reusing(lambda one: SURVEY(one, transposed), weight, ("survey", transposed))
    return tuple(one.clone() for one in made)


_MARK = "fxcast_reads_a_weight"

PACK_WEIGHT, SURVEY_WEIGHT = (
    define(f"{name}_weight{compat.signature_of(op)}", run, op)
    for name, op, run in (("pack", PACK, _pack), ("survey", SURVEY, _survey))
)
lower_as_read_only(PACK_WEIGHT)
