"""Fold autocast regions into one precision per node.

Regions nest, repeat and stand empty, and the outermost is often entered by the caller. Only the
innermost matters to an op. This pass finds it for each node, and leaves the fewest flat regions
that say the same:

    with autocast(bf16):                    with autocast(bf16):
        with autocast(bf16):                    a = x @ w
            a = x @ w               ->      with autocast(fp16):
        with autocast(fp16):                    b = x @ w
            b = x @ w

Subgraphs carry their own regions and are called with autocast off, because `torch.cond` traces
its branches' backward under the state of the call. Eager's weight cache is off in every region
that remains: it ignores the dtype, so a weight would keep the dtype of its first use.
"""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxcast.passes import compat
from fxcast.passes.context import Context
from fxcast.passes.decision import Decision, Region
from fxcast.passes.graph import nodes
from fxcast.passes.graph.autocast_state import (
    OFF,
    Precision,
    ThreadState,
    preserving_autocast,
    region_depth,
)
from fxcast.passes.graph.origin import frames_in, origin_of, regions_around
from fxcast.passes.verdicts import Verdict

# What `autocast.__enter__` and `__exit__` call, where Dynamo has traced into them.
_SETTERS = (
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
    torch.set_autocast_cache_enabled,
    torch.autocast_increment_nesting,
    torch.autocast_decrement_nesting,
    torch.clear_autocast_cache,
)


def fold(graph: fx.Graph, context: Context) -> list[Decision]:
    """Fold the regions of a Dynamo graph that is entered in the thread's current state."""
    with preserving_autocast():
        return _fold(graph, called_under=ThreadState.current().precision)


def states(graph: fx.Graph) -> Iterator[tuple[fx.Node, ThreadState]]:
    """Each call of `graph` and its subgraphs, with the state that it runs under."""
    with preserving_autocast():
        own = _replay(graph).states
    for node, state in own.items():
        inside = [(_module(holder).graph, entry) for holder, entry in _subgraphs(node, state)]
        yield node, state
        for subgraph, entry in inside:
            with preserving_autocast():
                entry.apply()
                inner = list(states(subgraph))
            yield from inner


def state_after(graph: fx.Graph) -> ThreadState:
    """The state that `graph` leaves, which differs if a region outlasts it or began before it."""
    with preserving_autocast():
        _replay(graph)
        return ThreadState.current()


def keeps_weight_casts(graph: fx.Graph) -> bool:
    """Whether eager's weight cache would be on throughout `graph`, and outlive it."""
    return (
        region_depth() > 0
        and all(state.cache_enabled for _, state in states(graph))
        and all(node.target is not torch.clear_autocast_cache for node in graph.nodes)
    )


@dataclass
class _Replay:
    states: dict[fx.Node, ThreadState] = field(default_factory=dict)
    """The state at each call that is not a switch."""
    switches: list[fx.Node] = field(default_factory=list)
    """The calls that change the state."""
    decisions: list[Decision] = field(default_factory=list)


def _replay(graph: fx.Graph) -> _Replay:
    """Run only the switches, so that torch itself says what each of them does."""
    replay, state = _Replay(), ThreadState.current()
    results: dict[fx.Node, Any] = {}
    entered: dict[fx.Node, tuple[Precision, list[fx.Node]]] = {}
    for node in graph.nodes:
        if node.target in (compat.enter_region, compat.exit_region, *_SETTERS):
            if node.target is compat.enter_region:
                entered[node] = (state.precision, [])
            elif node.target is compat.exit_region:
                around, inside = entered.pop(node.args[0])
                region = Region(state.precision, around)
                replay.decisions.append(_describe(node.args[0], region, inside, len(entered)))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Dynamo has shown them already
                results[node] = node.target(*fx.map_arg(node.args, results.__getitem__))
            replay.switches.append(node)
            state = ThreadState.current()
        elif node.op.startswith("call_"):
            replay.states[node] = state
            for _, inside in reversed(entered.values()):
                if inside:
                    break
                inside.append(node)
    return replay


def _describe(enter: fx.Node, region: Region, first_call: list[fx.Node], depth: int) -> Decision:
    if not first_call:
        return Decision(Verdict.DROPPED, "dropped region", "it is empty", enter.name, region=region)
    if region.precision == region.around:
        verdict, why = Verdict.DROPPED, f"it repeats the state around it ({region.around})"
    else:
        verdict, why = Verdict.FOLDED, f"{region.precision} wins over {region.around}"
    origin = origin_of(first_call[0])
    lines = regions_around(frames_in(first_call[0].stack_trace or ""))
    source = lines[depth] if depth < len(lines) else origin.source
    place = enter.name, source, origin.module
    return Decision(verdict, f"{verdict.value} region", why, *place, region=region)


def _subgraphs(node: fx.Node, state: ThreadState) -> list[tuple[fx.Node, ThreadState]]:
    """The arguments that hold a control-flow node's graphs, with the state that each starts in."""
    if not compat.only_runs_subgraphs(node):
        return []
    return [
        (holder, state.disabled() if holder is compat.backward_subgraph(node) else state)
        for holder in node.all_input_nodes
        if holder.op == "get_attr" and isinstance(_module(holder), fx.GraphModule)
    ]


def _module(holder: fx.Node) -> Any:
    return getattr(holder.graph.owning_module, str(holder.target), None)


def _separate(
    caller: fx.Node, holder: fx.Node, precision: Precision, names: dict[str, dict[Precision, str]]
) -> None:
    """Give `caller` a subgraph that no caller of another precision shares."""
    graph, shared = caller.graph, str(holder.target)
    copies = names.setdefault(shared, {precision: shared})
    if precision not in copies:
        copies[precision] = f"{shared}_copy_{len(copies)}"
        setattr(graph.owning_module, copies[precision], nodes.deep_copy(_module(holder)))
    if copies[precision] == shared:
        return
    with graph.inserting_before(caller):
        caller.replace_input_with(holder, graph.get_attr(copies[precision]))
    if compat.is_nested_region(caller):
        caller.update_arg(1, copies[precision])


def _fold(graph: fx.Graph, called_under: Precision) -> list[Decision]:
    replay = _replay(graph)
    wanted = {node: state.precision for node, state in replay.states.items()}
    names: dict[str, dict[Precision, str]] = {}
    callers = [(node, state) for node, state in replay.states.items() if _subgraphs(node, state)]
    for node, state in callers:
        for holder, entry in _subgraphs(node, state):
            _separate(node, holder, entry.precision, names)
    entries = {
        _module(holder).graph: entry
        for node, state in callers
        for holder, entry in _subgraphs(node, state)
    }
    for subgraph, entry in entries.items():
        entry.apply()
        replay.decisions += _fold(subgraph, called_under=OFF)
    wanted.update({node: OFF for node, _ in callers})

    for switch in reversed(replay.switches):
        graph.erase_node(switch)
    for precision, run in itertools.groupby(wanted, key=wanted.__getitem__):
        _enclose(list(run), precision, called_under)
    if graph.owning_module is not None:
        graph.owning_module.recompile()
    return replay.decisions


def _enclose(run: list[fx.Node], precision: Precision, around: Precision) -> None:
    """Put one region around `run` for each device type on which the precision differs."""
    graph = run[0].graph
    for device in compat.autocast_devices():
        dtype = precision.on(device)
        if dtype != around.on(device):
            with graph.inserting_before(run[0]):
                arguments = (device, dtype, dtype is not None, False)
                region = graph.call_function(compat.enter_region, arguments)
            with graph.inserting_after(run[-1]):
                graph.call_function(compat.exit_region, (region,))
