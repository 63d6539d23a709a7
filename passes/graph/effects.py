"""What the calls of a Dynamo graph write to, for the passes that move, merge or keep a value.

A write can be spelled in many ways: `mul_`, `+=`, `out=`, `inplace=True`, a `_foreach_` op, a
custom op, a batch norm's statistics. Each reaches the dispatcher as an op whose schema says what it
writes. So each call is run once more on its fake tensors, and its ops are watched. Views and
`.data` share a storage, so a write to one is a write to all. A call that cannot be followed is
taken to write to all its operands.

Later graphs need none of this: AOTAutograd has made them functional.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxcast.passes import compat
from fxcast.passes.autocast.fold import states
from fxcast.passes.graph.autocast_state import ThreadState, preserving_autocast
from fxcast.passes.graph.nodes import example, tensors_of
from fxcast.passes.graph.subgraphs import calls_in, subgraphs

_WRITES = "fxcast_writes"


class Effects:
    """Those of a graph and its subgraphs, as they were traced."""

    def __init__(self, graph: fx.Graph, since: fx.Node | None = None) -> None:
        """With `since`, only that call and the later ones count."""
        calls = list(itertools.dropwhile(lambda one: since and one[0] is not since, states(graph)))
        # From the end, so that a subgraph is seen before the call that runs it.
        for call, state in reversed(calls):
            if _WRITES not in call.meta:  # or an earlier pass has asked
                call.meta[_WRITES] = _written_by(call, state)
        self._written = _memory(one for call, _ in calls for one in call.meta[_WRITES])
        self._returned = _memory(_operands(graph.output_node()))

    def is_written(self, node: fx.Node) -> bool:
        """Whether any call writes to the memory of the node's tensors, before or after it."""
        return not self._written.isdisjoint(_memory(tensors_of(node)))

    def is_returned(self, node: fx.Node) -> bool:
        """Whether the caller gets that memory."""
        return not self._returned.isdisjoint(_memory(tensors_of(node)))


def writes(call: fx.Node) -> bool:
    """Whether `call` writes to an operand. `Effects` must have seen its graph."""
    return bool(call.meta.get(_WRITES))


def is_view(call: fx.Node) -> bool:
    """Whether a result of `call` shares the memory of an operand."""
    return not _memory(tensors_of(call)).isdisjoint(_memory(_operands(call)))


def _memory(tensors: Iterable[Tensor]) -> set[Hashable]:
    return {storage for tensor in tensors for storage in compat.storages_of(tensor)}


def _operands(node: fx.Node) -> list[Tensor]:
    return [tensor for one in node.all_input_nodes for tensor in tensors_of(one)]


def _written_in(graph: fx.Graph) -> set[Hashable]:
    return _memory(one for call in calls_in(graph) for one in call.meta.get(_WRITES, ()))


def _only_reads(call: fx.Node) -> bool:
    """Whether a higher-order op runs subgraphs, and no kernel of the user's, and none writes."""
    bodies = [body.graph for holder, body in subgraphs(call.graph) if call in holder.users]
    inputs = (one for body in bodies for one in body.find_nodes(op="placeholder"))
    memory = _memory(tensor for one in inputs for tensor in tensors_of(one))
    return bool(bodies) and all(memory.isdisjoint(_written_in(body)) for body in bodies)


def _written_by(call: fx.Node, state: ThreadState) -> list[Tensor]:
    operands = _operands(call)
    if compat.is_higher_order(call):
        return [] if _only_reads(call) else operands
    if (ops := _ops_of(call, state)) is None:
        return operands
    written, own = (one for op in ops for one in compat.written_by(*op)), _memory(operands)
    return [one for one in written if not own.isdisjoint(compat.storages_of(one))]


def only_cast(call: fx.Node, state: ThreadState, dtype: torch.dtype) -> list[fx.Node]:
    """The operands that `call` reads only through autocast's cast to `dtype`."""
    casts: dict[Hashable, set[torch.dtype | None]] = defaultdict(set)
    for op, args, kwargs in (compat.is_torchs_own_call(call) and _ops_of(call, state)) or ():
        if not op.is_view and op.namespace != "prim":
            for storage in _memory(filter(torch.is_tensor, compat.tree_leaves((args, kwargs)))):
                casts[storage].add(compat.dtype_cast_to(op, kwargs))
    memories = {node: _memory(tensors_of(node)) for node in call.all_input_nodes}
    return [node for node, own in memories.items() if [casts[one] for one in own] == [{dtype}]]


def takes(call: fx.Node, state: ThreadState, operands: list[fx.Node], dtype: torch.dtype) -> bool:
    """Whether `call` runs with these operands in `dtype`. `tensordot`, for one, wants all alike."""
    with compat.faking_with(_operands(call)[0]):
        instead = {one: example(one).to(dtype) for one in operands}
    return _ops_of(call, state, instead) is not None


def _ops_of(
    call: fx.Node, state: ThreadState, instead: Mapping[fx.Node, Tensor] | None = None
) -> list[tuple[compat.OpOverload, Any, Any]] | None:
    """Each with its arguments, after autocast. None if the call cannot be followed."""
    if not (operands := _operands(call)):
        return []
    args: Any
    args, kwargs = fx.map_arg(
        (call.args, call.kwargs), lambda one: (instead or {}).get(one, example(one))
    )
    function: Any = call.target
    try:
        if call.op == "call_method":
            function, args = getattr(args[0], function), args[1:]
        with preserving_autocast(), compat.listing_ops(operands[0]) as ops:
            state.apply()
            torch.set_autocast_cache_enabled(False)
            function(*args, **kwargs)
    except Exception:
        return None
    return ops
