"""Runs a program with fxcast in the place of its backend, and gathers the data of the run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxcast.backend import compile_graph
from fxcast.debug import compat
from fxcast.debug.data import Data
from fxcast.debug.run.adoption import Adoption
from fxcast.debug.run.observation import Observation
from fxcast.debug.run.peers import with_peers
from fxcast.debug.run.preview import preview_on_cuda
from fxcast.debug.run.program import Program
from fxcast.debug.run.training import Training
from fxcast.debug.watch.shadow import shadowed
from fxcast.options import parse_options
from fxcast.plan_file import read_plan

Backend = Callable[..., Callable[..., Any]]


def gather(
    program: Program,
    *,
    steps: int | None = None,
    watch_values: bool = False,
    plans: bool = False,
    on_cuda: bool = False,
    precision: Mapping[str, str] | None = None,
    progress: Callable[[str], None],
) -> tuple[Data, int]:
    """The run, and the program's exit status. This changes torch for the rest of the process.

    With `precision` the program follows that plan, and is compiled if it compiles nothing.
    """
    training = Training(steps)
    observation, traffic = Observation(training, watch_values, plans), _watch_traffic()
    training.on_step.append(lambda _: _report_step(training.steps + 1, progress))
    backend: Backend = functools.partial(_preview, progress) if on_cuda else compile_graph
    if monitor := observation.monitor:
        backend = functools.partial(shadowed, lambda: monitor, progress)

    def fxcast(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        progress(f"compiling graph {len(observation.records)}")
        if observation.planner:
            observation.planner.in_use |= read_plan((options.get("options") or {}).get("precision"))
        count = observation.coverage.wrapper_for(module)
        with compat.without_modes():
            return count(backend(module, inputs, **options))

    def edit(given: dict[str, Any]) -> dict[str, Any]:
        if given.get("backend", "inductor") not in ("inductor", "fxcast"):
            given |= {"mode": None, "options": None}  # they are that backend's
        if precision is not None:
            options = {**(given.get("options") or {}), "precision": precision}
            given |= {"mode": None, "options": options}
        return given | {"backend": fxcast}

    adoption = Adoption(edit, training)
    adoption.take_over_compile()
    if precision is not None:
        adoption.find_models(compiles=True)
    with observation.running():
        status = program.run()
    run = observation.to_dict() | {"comms": traffic()}
    return with_peers(run) if monitor else run, status


def _report_step(number: int, progress: Callable[[str], None]) -> None:
    if number >= 8 and number.bit_count() == 1:
        progress(f"{number} steps done")


def _watch_traffic() -> Callable[[], list[Data]]:
    if not torch.distributed.is_available():
        return list
    from fxcast.debug.run.traffic import Traffic

    traffic = Traffic()
    traffic.install()
    return traffic.rows


def _preview(
    progress: Callable[[str], None],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Records the graph for a GPU, and runs it in eager where it is."""
    if not torch.cuda.is_available() and torch.is_grad_enabled():
        progress("only the forward is shown, since autograd needs a real GPU")
    chosen = parse_options(mode, options)
    try:
        preview_on_cuda(module, inputs, chosen)
    except (RuntimeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        progress(f"this graph cannot be traced for a GPU on this machine: {reason}")
    return module.forward
