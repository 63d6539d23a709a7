"""Give attention on the CPU the keys and values that several heads share, and not their repeats.

    k2 = view(clone(expand(unsqueeze(k))))
    y = flash_attention(q, k2, v2)          ->      y = flash_attention(q, k, v)
    dk = sum(view(dk2))                             dk = dk2

The kernel then sums their gradients itself, in fp32. Backward also saves only the shared heads.
"""

from typing import Any, NamedTuple

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, decide
from fxcast.passes.graph import nodes
from fxcast.passes.graph.builder import Builder
from fxcast.passes.graph.nodes import dtype_of, operand, value
from fxcast.passes.verdicts import Verdict

_REPEATING = aten.clone.default, aten.expand.default, aten.unsqueeze.default
_RESHAPES = aten.view.default, aten.reshape.default, compat.UNSAFE_VIEW
_DROPPED = (*_REPEATING, *_RESHAPES, aten.slice.Tensor)


class _Repeat(NamedTuple):
    source: fx.Node
    casts: list[fx.Node]
    """Those of the repeats, as autocast adds them."""

    def shared(self) -> fx.Node:
        heads = self.source
        for cast in reversed(self.casts):
            heads = nodes.repeat(cast, cast, {operand(cast): heads})
        return heads


def shared_heads(graph: fx.Graph, context: Context) -> list[Decision]:
    decisions = []
    for node in graph.find_nodes(op="call_function", target=compat.CPU_ATTENTION):
        key, values = (_repeat_of(operand(node, at)) for at in (1, 2))
        if context.options.is_strict or not (key and values):
            continue
        shape = value(key.source).shape
        backwards = [
            one
            for one in operand(node, 1).users
            if one.target is compat.CPU_ATTENTION_BACKWARD and one.args[1:4] == node.args[:3]
        ]
        sums = {
            item: _sum_of(item, shape) for one in backwards for item in one.users if item.args[1]
        }
        is_summed = all(found or not item.users for item, found in sums.items())
        # Backward would read the source itself, which the caller may have written to by then.
        is_safe = not (backwards and any(_is_callers(one.source) for one in (key, values)))
        is_safe = is_safe and node.args[0] not in node.args[1:3]
        if _same(shape, value(values.source).shape) and is_summed and is_safe:
            why = "it reads the heads that they repeat"
            decisions.append(decide(node, Verdict.REWRITTEN, "keys not repeated", why))
            _share(node, backwards, sums, key.shared(), values.shared())
    if decisions:
        graph.eliminate_dead_code(lambda one: one.target not in _DROPPED and not nodes.is_cast(one))
    return decisions


def _is_callers(heads: fx.Node) -> bool:
    base = nodes.base_of(heads)
    return base.op == "placeholder" or nodes.escapes(base)


def _share(
    node: fx.Node, backwards: list[fx.Node], sums: dict[fx.Node, Any], *heads: fx.Node
) -> None:
    repeated = [operand(node, at) for at in (1, 2)]
    node.args = node.args[0], *heads, *node.args[3:]
    for old in backwards:
        new = nodes.repeat(old, old, dict(zip(repeated, heads, strict=True)))
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)
    for item, total in sums.items():
        index: Any = item.args[1]
        item.meta["val"] = value(operand(item))[index]
        if total:
            build = Builder(total)
            whole = build(aten.unsqueeze.default, build.cast(item, dtype_of(total)), 2)
            nodes.replace(total, whole)


def _repeat_of(heads: fx.Node) -> _Repeat | None:
    """The tensor of which `heads` has each head several times in a row."""
    casts, node = list[fx.Node](), heads
    for _ in range(nodes.MOST_VIEWS):
        if not (nodes.is_cast(node) or node.target in _RESHAPES):
            break
        casts, node = casts + [node] * nodes.is_cast(node), operand(node)
    steps = [node]
    for op in _REPEATING:
        if steps[-1].target is not op:
            return None
        steps.append(_before_whole_slices(operand(steps[-1])))
    repeated, source = value(steps[0]).shape, value(steps[-1]).shape
    if len(source) != 4 or len(repeated) != 5 or steps[2].args[1] not in (2, -3):
        return None
    batch, count, *matrix = source
    expected = (batch, count, repeated[2], *matrix, batch, count * repeated[2], *matrix)
    has_rows = statically_known_true(value(steps[-1]).stride(-1) == 1)  # as torch's kernel needs
    is_alike = _same((*repeated, *value(heads).shape), expected)
    return _Repeat(steps[-1], casts) if is_alike and has_rows else None


def _before_whole_slices(node: fx.Node) -> fx.Node:
    """A `:` leaves one behind where the size is dynamic."""
    while node.target is aten.slice.Tensor and _same(value(node).shape, value(operand(node)).shape):
        node = operand(node)
    return node


def _sum_of(gradient: fx.Node, shared: Any) -> fx.Node | None:
    """The node that adds up the repeats of each head, if only that reads `gradient`."""
    node = gradient
    while len(node.users) == 1 and node.target is not aten.sum.dim_IntList:
        (node,) = node.users
        is_a_copy = node.target is aten.clone.default or nodes.is_cast(node)
        if not (is_a_copy or node.target in (*_RESHAPES, aten.sum.dim_IntList)):
            return None
    is_the_sum = node.target is aten.sum.dim_IntList and node.args[1:] == ([2], True)
    return node if is_the_sum and _same(value(node).shape, (*shared[:2], 1, *shared[2:])) else None


def _same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and statically_known_true(sym_eq(tuple(one), tuple(other)))
