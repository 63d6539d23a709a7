"""Checks the plan of `numerics --plan` in a new run, and widens it until it cures."""

from collections.abc import Callable

from fxcast.debug.data import Data
from fxcast.debug.run.child import Tell, run_child
from fxcast.debug.run.gather import gather
from fxcast.debug.run.program import Program
from fxcast.plan_file import lies_within

_MOST_RERUNS, _STEPS_AFTER = 8, 20


def verified(
    run: Data, program: Program, steps: int | None, progress: Callable[[str], None]
) -> Data:
    """The run's plan, or a wider one. If none cures, the first stays, and says what it leaves."""
    plan, faults = run["plan"], _curable(run["numerics"]["faults"])
    if not faults:
        return plan  # type: ignore[no-any-return]
    # Once the weights are NaN, a run shows no later overflow.
    steps, precision = steps or max(one["step"] for one in faults) + _STEPS_AFTER, plan["precision"]
    is_untried, first_left = "fp32" in precision.values(), None if precision else faults
    for _ in range(_MOST_RERUNS):
        if not is_untried and precision == (precision := _widened(precision, faults)):
            break
        progress(f"running again, with {len(precision)} entries in the plan")
        told, problem = run_child(_rerun, program, precision, steps)
        if not told:
            progress(f"the plan is not checked, since {problem}")
            return plan  # type: ignore[no-any-return]
        faults, is_untried = _curable(told[0]["faults"]), False
        first_left = first_left or faults
        if not faults:
            others = [
                one
                for one in told[0]["faults"]
                if _kind(one) in map(_kind, run["numerics"]["faults"])
            ]
            return _with(plan, precision, others)
    return _with(plan, plan["precision"], first_left or faults)


def _kind(fault: Data) -> tuple[str, ...]:
    return fault["kind"], fault["source"], fault["module"]


def _curable(faults: list[Data]) -> list[Data]:
    kinds = "overflow", "cast overflow", "constant overflow"
    return [one for one in faults if one["kind"] in kinds and one["dtype"] == "fp16"]


def _widened(precision: dict[str, str], faults: list[Data]) -> dict[str, str]:
    """A fault's own module comes first. If that is in fp32, then the one around all that is."""
    for module in {_next_around(one["module"], precision) for one in faults}:
        outside = {name: x for name, x in precision.items() if not lies_within(name, module)}
        precision = {**outside, module: "fp32"}
    return precision


def _next_around(module: str, precision: dict[str, str]) -> str:
    while module and _format_of(module, precision) == "fp32":
        module = module.rpartition(".")[0]
    return module


def _format_of(module: str, precision: dict[str, str]) -> str:
    around = [one for name, one in precision.items() if lies_within(module, name)]
    return around[-1] if around else ""


def _with(plan: Data, precision: dict[str, str], uncured: list[Data]) -> Data:
    wide = (share for name, share in plan["work"].items() if _format_of(name, precision) == "fp32")
    places = dict.fromkeys((one["source"], one["module"]) for one in uncured)
    return plan | {
        "precision": precision,
        "fp32_share": sum(wide),
        "uncured": [{"source": source, "module": module} for source, module in places],
    }


def _rerun(tell: Tell, program: Program, precision: dict[str, str], steps: int) -> int:
    how = {"steps": steps, "watch_values": True, "precision": precision}
    run, status = gather(program, progress=lambda _: None, **how)  # type: ignore[arg-type]
    if not status or run["numerics"]["faults"]:
        tell({"faults": run["numerics"]["faults"]})
    return status
