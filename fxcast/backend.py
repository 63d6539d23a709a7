"""The `torch.compile` backend: our passes, hooked into Inductor."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxcast import compat, driver, observer, threads
from fxcast.inductor import compile_with_inductor
from fxcast.observer import Observer
from fxcast.options import parse_options
from fxcast.passes import pipeline
from fxcast.passes.comms.transfer import groups_of
from fxcast.passes.context import Machine, Options

threads.guard_our_tracing()


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs."""
    chosen = parse_options(mode, options)
    context = driver.context_for(module.graph, chosen, Machine.here())
    _check_peers(module.graph, chosen)
    wrappers = [wrapper_for(module) for wrapper_for in observer.wrappers]
    with _observed(module, chosen) as watching:
        compilation = driver.Compilation(context, watching)
        compiled = driver.compile_with(compile_with_inductor, module, example_inputs, compilation)
    for wrap in wrappers:
        compiled = wrap(compiled)
    return compiled


compile_graph.reset = compat.reset_cuda_graphs  # type: ignore[attr-defined]


def _observed(
    module: fx.GraphModule, options: Options
) -> contextlib.AbstractContextManager[Observer]:
    if not observer.recordings and options.dump_dir is None:
        return contextlib.nullcontext(Observer())
    from fxcast.debug.record.recording import recorded

    return recorded(module, options.dump_dir)


def _check_peers(graph: fx.Graph, options: Options) -> None:
    """Ranks that compile with different wires would send each other messages of other sizes."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    from fxcast.distributed.agreement import agree_through_store

    senders = [each.name for each in pipeline.PASSES if each.changes_messages]
    disabled = [name for name in senders if name in options.disable]
    terms = {"wire": options.wire, "wire_min_bytes": options.wire_min_bytes, "disable": disabled}
    # They decide whether an all-gather carries codes.
    terms |= {name: getattr(options, name) for name in ("matmul", "scaling", "matmul_min_size")}
    for group in groups_of(graph):
        agree_through_store(group, terms)
