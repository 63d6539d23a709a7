"""Which values backward can take rounded to 8 bits.

Multiplying a gradient by a rounded value gives it the same small relative error. On the way there
the value may pass through ops that magnify no error. Any op that is not listed may magnify it.
Attention's backward is one of those: it computes the scores again, and takes their exponential.
"""

import operator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fxcast.passes import compat
from fxcast.passes.activations.cancellation import cancelling, root_of
from fxcast.passes.compat import aten
from fxcast.passes.graph import nodes
from fxcast.passes.graph.nodes import value
from fxcast.passes.matmul.lowering import is_quantizing

_SMOOTH = {
    *(aten.add, aten.sub, aten.mul, aten.neg, aten.abs, aten.sum, aten.mean, aten.where),
    *(aten.sigmoid, aten.tanh, aten.erf, aten.clamp_min, aten.clamp_max),
    *(aten.cat, aten.constant_pad_nd, aten.flip, aten.slice_scatter, aten.select_scatter),
}
_KEEP_SIGNS = {aten.clone, aten.relu}
_COMPARISONS = {aten.le, aten.lt, aten.ge, aten.gt}

# Their decompositions take an exponential, but are smooth as a whole.
DERIVATIVES = {aten.silu_backward, aten.gelu_backward, aten.mish_backward, aten.elu_backward}
_ACTIVATIONS = {aten.silu, aten.gelu, aten.mish, aten.elu, *DERIVATIVES}

FLAT_BELOW = -32
"""Below it these activations, a sigmoid and their derivatives are constant, to within 1e-12."""

# These read the value as a factor, or only for its shape.
_LINEAR = {
    *(op.overloadpacket for op in (*nodes.MATRIX_OPS, compat.GROUPED_MM)),
    *(aten.max_pool2d_with_indices_backward, aten.avg_pool2d_backward),
}


@dataclass(frozen=True)
class Need:
    why_exact: str | None = None
    keeps_signs: bool = False
    """Whether it is compared with 0, so that no other value may be rounded to 0."""
    reads_all: bool = True
    """Whether values below `FLAT_BELOW` differ. If not, a dead channel need not set a scale."""


def needs(graph: fx.Graph, is_joint: bool = False) -> dict[fx.Node, Need]:
    """What backward needs of each value. In a joint graph that is an estimate."""
    gradients, found = nodes.gradients(graph), dict[fx.Node, Need]()
    terms = cancelling(graph, gradients)
    for node in reversed(graph.nodes):
        if node in gradients:
            continue
        users = [one for one in node.users if not (is_joint and _stays_in_forward(one, gradients))]
        each = [_need(node, user, found.get(user)) for user in users]
        if any(one in terms and one.target not in nodes.SIZE_QUERIES for one in users):
            each.append(Need("its gradient is a sum that could cancel, as for close vectors"))
        why = next((one.why_exact for one in each if one.why_exact), None)
        found[node] = Need(
            why, any(one.keeps_signs for one in each), any(one.reads_all for one in each)
        )
    return found


def _stays_in_forward(node: fx.Node, gradients: set[fx.Node]) -> bool:
    is_costly = nodes.is_boundary(node) or torch.Tag.reduction in getattr(node.target, "tags", ())
    return (
        node not in gradients
        and is_costly
        and not nodes.is_view(node)
        and "recompute" not in node.meta
    )


def _need(node: fx.Node, user: fx.Node, after: Need | None) -> Need:
    """What `user` needs of `node`. `after` is what is needed of `user`, or None for a gradient."""
    op = compat.packet_of(user)
    if user.target in nodes.SIZE_QUERIES:
        return Need(reads_all=False)
    if is_quantizing(user, node):
        return Need()
    is_widened_or_rounded = nodes.is_cast(user) and value(user).itemsize > 1
    if (
        nodes.is_view(user)
        or is_widened_or_rounded
        or op in _KEEP_SIGNS
        or user.target is operator.getitem
    ):
        return after or Need()
    if op in _COMPARISONS and user.args[0] is node and user.args[1] == 0:
        return Need(keeps_signs=True)
    if isinstance(value(user), Tensor) and not value(user).is_floating_point():
        return Need("it decides a mask, a tie or an index")
    if op is aten.sub and after and all(isinstance(one, fx.Node) for one in user.args):
        return Need("a difference is computed from it again, which could cancel")
    if op is aten.add and after and _may_cancel(user):
        return Need("a sum is computed from it again, which could cancel")
    if not _is_smooth(node, user):
        return Need(f"backward's {compat.eager_op_name(user)} would magnify its error")
    if nodes.elements(node) < nodes.elements(user) and torch.Tag.pointwise in getattr(
        user.target, "tags", ()
    ):
        return Need("it is a statistic, or another value that many elements share")
    if after and after.keeps_signs:
        return Need("a mask is computed from it again")
    is_flat = compat.eager_op(user) in (*_ACTIVATIONS, aten.sigmoid)
    return replace(after or Need(), reads_all=not is_flat)


def _may_cancel(addition: fx.Node) -> bool:
    """A bias cannot, nor can two terms of one formula. A residual's sum is saved itself."""
    terms = [
        one for one in addition.all_input_nodes if nodes.is_float(one) and value(one).dim() > 1
    ]
    is_saved = addition.meta.get("recompute") is CheckpointPolicy.MUST_SAVE
    return len(set(map(root_of, terms))) > 1 and not is_saved


def _is_smooth(node: fx.Node, user: fx.Node) -> bool:
    op = compat.packet_of(user)
    if op in _SMOOTH or op in _LINEAR or compat.eager_op(user) in _ACTIVATIONS:
        return True
    if op is aten.pow:
        return isinstance(user.args[1], int | float) and user.args[1] >= 1
    return op is aten.div and user.args[1] is not node and not user.kwargs
