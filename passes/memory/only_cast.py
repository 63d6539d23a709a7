"""Finds the operands that a call reads only through autocast's cast."""

from typing import Any

import torch
from torch import Tensor, fx

from fxcast.passes import compat
from fxcast.passes.graph.autocast_state import ThreadState, preserving_autocast
from fxcast.passes.graph.nodes import example


def only_cast(call: fx.Node, state: ThreadState, dtype: torch.dtype) -> set[fx.Node]:
    """Runs a call of a Dynamo graph on new fake tensors, since the rules are the dispatcher's."""
    if not compat.is_torchs_own_call(call) or not state.precision.dtypes:
        return set()
    reads: list[tuple[Tensor, torch.dtype | None]] = []

    def see(op: compat.OpOverload, args: Any, kwargs: Any) -> None:
        def note(one: Any) -> None:
            if isinstance(one, Tensor) and not op.is_view and op.namespace != "prim":
                reads.append((one, compat.dtype_cast_to(op, kwargs)))

        fx.node.map_aggregate((args, kwargs), note)

    function = getattr(Tensor, call.target) if isinstance(call.target, str) else call.target
    with compat.faking_apart(), preserving_autocast():
        twins = {node: fx.node.map_aggregate(example(node), _twin) for node in call.all_input_nodes}
        args, kwargs = fx.map_arg((call.args, call.kwargs), twins.__getitem__)
        state.apply()
        torch.set_autocast_cache_enabled(False)
        try:
            with compat.seeing_ops(see):
                function(*args, **kwargs)
        except RuntimeError:  # such as of a size that depends on the data
            return set()
    return {
        node
        for node, twin in twins.items()
        if isinstance(twin, Tensor)
        and {cast for operand, cast in reads if compat.share_memory(operand, twin)} == {dtype}
    }


def _twin(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return compat.example_size(value) if isinstance(value, torch.SymInt) else value
    shape, strides = ([*map(compat.example_size, sizes)] for sizes in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
