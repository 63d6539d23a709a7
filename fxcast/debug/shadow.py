"""The backend of `numerics`: each graph runs in eager, and its compiled form runs beside it.

Fusion keeps intermediates in fp32, so it can hide an overflow that eager hits, or reach one that
eager's rounding avoids. Comparing which of the forward's results are finite shows both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, fx

from fxcast.backend import compile_graph
from fxcast.debug import compat
from fxcast.debug.call import floats
from fxcast.debug.events import Event
from fxcast.debug.monitor import Monitor
from fxcast.debug.preview import deep_copy
from fxcast.debug.ranges import extremes, finite_extremes
from fxcast.passes.origin import origin_of
from fxcast.passes.precision import dtype_name


def shadowed(
    monitor: Monitor, module: fx.GraphModule, inputs: Sequence[Any], **options: Any
) -> Callable[..., Any]:
    eager = deep_copy(module)
    written = [compat.was_written(node) for node in module.graph.find_nodes(op="placeholder")]
    with compat.without_modes():
        compiled = compile_graph(module, inputs, **options)

    def call(*args: Any) -> Any:
        gpus = list({one.device for one in floats(args) if one.is_cuda})
        with compat.without_modes(), torch.random.fork_rng(gpus):
            fused = list(map(_is_finite, compiled(*map(_spare, args, written))))
        monitor.latest = None
        with torch.fx.traceback.preserve_node_meta():
            results = fx.Interpreter(eager).run(*args)
        with compat.without_modes():
            _compare(monitor, eager, args, results, fused)
        return results

    return torch.compiler.disable(call)  # type: ignore[no-any-return]


def _compare(
    monitor: Monitor, module: fx.GraphModule, args: Any, results: Any, fused: list[bool]
) -> None:
    finite = list(map(_is_finite, results))
    if monitor.latest and all(fused) and not all(finite):
        monitor.latest.fusion = (
            "Eager hits this; the compiled graph hides it by fusing ops in fp32."
        )
    returned = compat.leaves(module.graph.output_node().args)
    for node, result, in_eager, when_fused in zip(returned, results, finite, fused, strict=True):
        if in_eager and not when_fused:
            origin, step = origin_of(node), monitor.training.steps
            place = (origin.source, origin.module, "forward", step)
            event = Event(
                "overflow",
                origin.call,
                dtype_name(result.dtype),
                *place,
                finite_extremes(floats(args)),
                "inf or nan",
            )
            event.fusion = (
                "Only the compiled graph hits this, here or before; eager's rounding hides it."
            )
            monitor.events.add(event)


def _spare(argument: Any, is_written: bool) -> Any:
    """A copy of what the graph may write to. Batch norm does not own up to its writes."""
    if not isinstance(argument, Tensor) or not (is_written or argument.dim() == 1):
        return argument
    if not compat.is_plain(argument):
        return argument.clone()
    storage = argument.untyped_storage().clone()
    twin = argument.new_empty(0).set_(
        storage, argument.storage_offset(), argument.shape, argument.stride()
    )
    return twin.requires_grad_().clone() if argument.requires_grad else twin


def _is_finite(result: object) -> bool:
    return all(abs(end) < float("inf") for one in floats(result) for end in extremes(one.detach()))
