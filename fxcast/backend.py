"""The `torch.compile` backend: our passes, hooked into Inductor."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxcast import codegen, compat, passes
from fxcast.codegen.cpu import instruction_set
from fxcast.options import Options
from fxcast.passes.fold import keeps_weight_casts, state_after
from fxcast.passes.pipeline import Level, Settings
from fxcast.passes.precision import ThreadState, region_depth
from fxcast.passes.transfer import groups_of
from fxcast.passes.widen import emulated_dtypes
from fxcast.record import recorded, run_passes

# Inductor's patterns merge ops, such as a product and an addition, and so merge their roundings.
_STRICT = {"emulate_precision_casts": True, "pattern_matcher": False}

_CHANGE_MESSAGES = ("narrow", "collectives", "transport")

compat.keep_dynamo_out_of_the_weight_cache()


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs."""
    chosen = Options.parse(mode, options)
    settings = _settings(module.graph, chosen)
    _check_peers(module.graph, settings)
    before, after = ThreadState.current(), state_after(module.graph)

    with recorded(module, chosen.dump_dir) as record:
        run = functools.partial(run_passes, settings, record)
        run(Level.DYNAMO, "dynamo", module.graph)
        compiled = compat.compile_with_inductor(
            module,
            example_inputs,
            {**(_STRICT if settings.is_strict else {}), **chosen.inductor},
            # Older releases of torch leave the ambient dtype out of their own key.
            cache_key=f"{_source_digest()} {settings} {before.precision}",
            on_joint=functools.partial(run, Level.JOINT, "joint"),
            on_split=functools.partial(run, Level.SPLIT),
            on_code=record.add_inductor_code if record else lambda phase, code: None,
        )
    return compiled if after == before else _leaving(after, after.depth - before.depth, compiled)


compile_graph.reset = compat.reset_cuda_graphs  # type: ignore[attr-defined]


def _settings(graph: fx.Graph, options: Options) -> Settings:
    why_no_reuse = None
    if not keeps_weight_casts(graph) or torch.is_inference_mode_enabled():
        why_no_reuse = "eager would not keep it either, and so would see a write to the weight"
    elif compat.uses_cuda_graphs(options.inductor):
        why_no_reuse = "a CUDA graph owns the memory of its tensors"
    return Settings(
        disable=tuple(sorted(options.disable)),
        emulated=emulated_dtypes(),
        instruction_set=instruction_set(),
        why_no_reuse=why_no_reuse,
        wire=options.wire,
        wire_min_bytes=options.wire_min_bytes,
        is_strict=options.numerics == "strict",
    )


def _check_peers(graph: fx.Graph, settings: Settings) -> None:
    """Ranks that compile with different wires would send each other messages of other sizes."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    from fxcast.distributed.agreement import agree_through_store

    disabled = [name for name in _CHANGE_MESSAGES if name in settings.disable]
    terms = {"wire": settings.wire, "wire_min_bytes": settings.wire_min_bytes, "disable": disabled}
    for group in groups_of(graph):
        agree_through_store(group, terms)


def _leaving(state: ThreadState, deeper: int, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Finish a graph that enters or leaves a region of which the rest lies outside it."""

    def call(*args: Any) -> Any:
        results = compiled(*args)
        state.at_depth(region_depth() + deeper).apply()
        return results

    return torch.compiler.disable(call)  # type: ignore[no-any-return]


@functools.cache
def _source_digest() -> str:
    """Changes whenever the code that rewrites graphs does."""
    digest = hashlib.sha256()
    for folder in (Path(__file__).parent, Path(passes.__path__[0]), Path(codegen.__path__[0])):
        for path in sorted(folder.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
