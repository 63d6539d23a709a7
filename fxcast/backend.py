"""The `torch.compile` backend: our passes, hooked into Inductor."""

import contextlib
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxcast import compat, driver, observer, threads
from fxcast.idle_options import noting_effects, witness_for
from fxcast.inductor import compile_with_inductor
from fxcast.observer import Observer
from fxcast.options import parse_options, snapshot
from fxcast.passes.context import Machine, Options

threads.guard_our_tracing()

# Inductor imports it for its first C++ build. Old releases then keep the callers' frames until some
# later collection, and freeing DDP's frame in the middle of its next graph makes that one fail.
with contextlib.suppress(ImportError):
    importlib.import_module("setuptools")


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
    wrappers = [wrapper_for(module) for wrapper_for in observer.wrappers]
    with _observed(module, chosen) as watching:
        compilation = driver.Compilation(context, watching, checks_peers=True)
        with noting_effects(module, compilation):
            compiled = driver.compile_with(
                compile_with_inductor, module, example_inputs, compilation
            )
    for wrap in (watching.counting, *wrappers):
        compiled = wrap(compiled)
    return compiled


compile_graph.reset = compat.reset_cuda_graphs  # type: ignore[attr-defined]
compat.editing_options(compile_graph, snapshot, witness_for)


def _observed(
    module: fx.GraphModule, options: Options
) -> contextlib.AbstractContextManager[Observer]:
    if not observer.recordings and options.dump_dir is None:
        return contextlib.nullcontext(Observer())
    from fxcast.debug.record.recording import recorded

    return recorded(module, options.dump_dir)
