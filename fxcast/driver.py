"""Takes one of Dynamo's graphs through every level of passes, for the backend and for previews."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxcast import caching, compat
from fxcast.codegen.placement import Placement
from fxcast.module_formats import mark_formats
from fxcast.module_tree import model_finder
from fxcast.observer import Observer
from fxcast.passes import pipeline
from fxcast.passes.activations.saving_costs import with_new_sizes
from fxcast.passes.autocast.fold import keeps_weight_casts, state_after
from fxcast.passes.autocast.plan import mark_wide_inputs, plan
from fxcast.passes.autocast.tracing import tracing_like_eager
from fxcast.passes.comms.transfer import groups_of
from fxcast.passes.context import Context, Machine, Options
from fxcast.passes.decision import Decision
from fxcast.passes.graph.autocast_state import ThreadState, region_depth
from fxcast.passes.graph.halves import Halves
from fxcast.passes.graph.nodes import deep_copy, has_a_gradient
from fxcast.passes.graph.roles import mark_roles
from fxcast.passes.loss.returned import with_returned_logits
from fxcast.passes.pipeline import Level
from fxcast.passes.runtime.gradient_ops import seeing_absent_gradients
from fxcast.passes.soundness.checks import checking_inductor
from fxcast.passes.verdicts import Verdict
from fxcast.passes.weights.editor import only_read_inputs, requests_of
from fxcast.passes.weights.supplier import Supplier

LEVELS = {
    "dynamo": Level.DYNAMO,
    "joint": Level.JOINT,
    "partition": Level.PARTITION,
    "forward": Level.SPLIT,
    "backward": Level.SPLIT,
}
"""The phases of a compilation, in order, and which passes each one runs."""


@dataclass(frozen=True)
class Compilation:
    context: Context
    observer: Observer
    checks_peers: bool = False
    """Whether other ranks compile too, which they do not for a preview."""
    heard: defaultdict[str, list[Decision]] = field(default_factory=lambda: defaultdict(list))
    """The decisions of each pass that has run, but for those on casts."""

    def run_phase(self, phase: str, graph: fx.Graph | Halves) -> None:
        self.observer.start(phase, graph)
        for name, decisions in pipeline.run(graph, LEVELS[phase], self.context):
            self.observer.add(phase, name, graph, decisions)
            self.heard[name] += [one for one in decisions if not one.cast]
        if phase == "joint" and self.checks_peers and isinstance(graph, fx.Graph):
            _check_peers(graph, self.context.options)
        self.observer.finish(phase, graph)

    def run_partition(
        self, split: Callable[..., Any], joint: fx.GraphModule, inputs: Any, **how: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        with with_new_sizes(joint.graph, self.context):
            forward, backward = split(joint, inputs, **how)
        self.run_phase("partition", Halves(forward.graph, backward.graph, how["num_fwd_outputs"]))
        forward.recompile()
        backward.recompile()
        return forward, backward


def _check_peers(joint: fx.Graph, options: Options) -> None:
    if groups_of(joint):
        from fxcast.distributed.compile_check import check_peers  # some builds lack its imports

        check_peers(joint, options)


Engine = Callable[[fx.GraphModule, Sequence[Any], Compilation], Callable[..., Any]]
"""Traces a Dynamo graph, hands each later graph to the compilation, and gives what to call."""


def compile_with(
    engine: Engine, module: fx.GraphModule, inputs: Sequence[Any], compilation: Compilation
) -> Callable[..., Any]:
    before, after = ThreadState.current(), state_after(module.graph)
    options = compilation.context.options
    trains = any(map(has_a_gradient, module.graph.output_node().all_input_nodes))
    if compat.may_get_tangents():
        why = "its inputs may have forward-mode tangents, which compiled code would drop"
        compilation.observer.start("dynamo", module.graph)
        compilation.observer.add_declined(Decision(Verdict.DECLINED, "left in eager", why))
        apply_plan(module, inputs, options)
        return module.forward
    _mark_plan(module, inputs, options)
    if options.matmul or options.weights or options.precision or options.activations:
        mark_roles(module.graph, model_finder())
    if options.weights:
        # Dynamo goes on to read the inputs of its own graph, so it must not get more.
        module = compat.with_sources_of(module, deep_copy(module))
    compilation.run_phase("dynamo", module.graph)
    requests, only_read = requests_of(module.graph), only_read_inputs(module.graph)
    added = module.graph.find_nodes(op="placeholder")[len(inputs) :]
    inputs = [*inputs, *compat.fakes_beside(inputs, [one.meta["example_value"] for one in added])]
    with (
        caching.fresh_trace_if_needed(module, compilation.context),
        tracing_like_eager(),
        checking_inductor(compilation.observer.add_declined),
        compat.running_without_autocast(),
    ):
        compiled = engine(module, inputs, compilation)
    if trains and "unreached" not in options.disable:
        compiled = torch.compiler.disable(seeing_absent_gradients(compiled))
    compiled = with_returned_logits(compiled, module.graph)
    if requests or only_read:
        compiled = torch.compiler.disable(Supplier(compiled, requests, only_read).__call__)
    return compiled if after == before else _leaving(after, after.depth - before.depth, compiled)


def apply_plan(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
    """Edit a Dynamo graph so that it follows "precision" when it runs in eager."""
    if "plan" not in options.disable:
        _mark_plan(module, inputs, options)
        plan(module.graph, Context(options, Machine.here()))


def _mark_plan(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
    if options.precision:
        mark_formats(module, options.precision)
        mark_wide_inputs(module.graph, inputs)


def context_for(graph: fx.Graph, options: Options, machine: Machine) -> Context:
    """The context of a Dynamo graph that is entered in the thread's current state."""
    why_no_reuse = None
    if not keeps_weight_casts(graph) or torch.is_inference_mode_enabled():
        why_no_reuse = "eager would not keep it either, and so would see a write to the weight"
    elif compat.uses_cuda_graphs(options.inductor):
        why_no_reuse = "a CUDA graph owns the memory of its tensors"
    placement = Placement.here() if options.wire else Placement()
    return Context(options, machine, why_no_reuse, placement)


def _leaving(state: ThreadState, deeper: int, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Finish a graph that enters or leaves a region of which the rest lies outside it."""

    def call(*args: Any) -> Any:
        results = compiled(*args)
        state.at_depth(region_depth() + deeper).apply()
        return results

    return torch.compiler.disable(call)  # type: ignore[no-any-return]
