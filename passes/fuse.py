"""Run the casts that stand alone in our own kernels.

A cast between two stored tensors is a pass over memory of its own, and ours are faster than
Inductor's. A chain of casts becomes one kernel, whatever views lie between its steps:

    a = cast(w, bf16)
    b = permute(a)              ->      c = run("fp32 -> fp32(bf16(in0))", [permute(w)])
    c = cast(b, fp32)

A cast next to other pointwise work is left to Inductor, which fuses it at no cost in memory
traffic. Our op would split that kernel in two.
"""

import operator
from dataclasses import dataclass

from torch import fx

from fxcast.codegen import launch
from fxcast.codegen.formats import format_of
from fxcast.codegen.ir import cast_kernel
from fxcast.passes import nodes, ops
from fxcast.passes.compat import aten
from fxcast.passes.decision import Decision, decide
from fxcast.passes.nodes import dtype_of, operand, value

# The views that keep every element, so that a cast commutes with them at no extra work.
_RELABELINGS = (aten.permute.default, aten.reshape.default, aten.view.default)


@dataclass(frozen=True)
class _Chain:
    """Casts and views in the order that they apply to `source`."""

    source: fx.Node
    casts: list[fx.Node]
    views: list[fx.Node]


def fuse(graph: fx.Graph) -> list[Decision]:
    decisions = []
    for cast in nodes.casts(graph):
        if not any(map(nodes.is_boundary, nodes.readers(cast))):
            continue
        chain = _chain_ending_in(cast)
        if objection := _objection(chain):
            decisions.append(decide(cast, "left to Inductor", objection))
        else:
            decisions += _launch(chain)
    judged = {decision.node for decision in decisions}
    return decisions + [
        decide(cast, "left to Inductor", "it fuses with the op that reads it")
        for cast in nodes.casts(graph)
        if cast.name not in judged
    ]


def _chain_ending_in(last: fx.Node) -> _Chain:
    casts, views = [last], []
    passed: list[fx.Node] = []
    node = operand(last)
    while nodes.is_cast(node) or node.target in _RELABELINGS:
        if nodes.is_cast(node):
            casts.append(node)
            views += passed
            passed = []
        else:
            passed.append(node)
        node = operand(node)
    return _Chain(operand(casts[-1]), casts[::-1], views[::-1])


def _objection(chain: _Chain) -> str | None:
    if not nodes.is_boundary(nodes.base_of(chain.source)):
        return "it fuses with the op that computes its input"
    if not nodes.is_dense(value(chain.source)):
        return "it fuses with the gathering of a strided input"
    dtypes = [dtype_of(node) for node in (chain.source, *chain.casts)]
    if unknown := [dtype for dtype in dtypes if format_of(dtype) is None]:
        return f"fxcast has no kernel for {unknown[0]}"
    return launch.unsupported(cast_kernel(*dtypes), value(chain.source).device)


def _launch(chain: _Chain) -> list[Decision]:
    kernel = str(cast_kernel(*map(dtype_of, (chain.source, *chain.casts))))
    last, source = chain.casts[-1], chain.source
    for view in chain.views:
        assert callable(view.target)
        source = nodes.insert(last, view.target, source, *view.args[1:], like=view)
    call = nodes.insert(last, ops.RUN, kernel, [source], like=chain.casts[0])
    decisions = [decide(cast, "fused", f"into the kernel {kernel}") for cast in chain.casts]
    nodes.replace(last, nodes.insert(last, operator.getitem, call, 0))
    return decisions
