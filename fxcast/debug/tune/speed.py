"""Times a plan in the compiled program, beside the same program in 16 bits."""

from fxcast.debug.compare.comparison import Budget, rows_of, run_candidate
from fxcast.debug.compare.steps import Candidate
from fxcast.debug.data import Data
from fxcast.debug.run.program import Program

_STEPS = 12


def speed_of(program: Program, precision: dict[str, str], of_weights: bool) -> Data:
    """Kept weights serve only inference, so their plan is timed on a forward."""
    plain, planned = ({"weights": "keep"}, {"weights": "int8"}) if of_weights else ({}, {})
    runs, steps = [], _STEPS
    for options in (plain, {**planned, "precision": precision}):
        candidate = Candidate("fxcast", options, only_forward=of_weights)
        runs.append((candidate, outcome := run_candidate(program, candidate, steps, None)))
        steps = len(outcome.told) or steps
    before, after = rows_of(runs, Budget(0, 0))
    problem = before["problem"] or after["problem"]
    figures = {key: None if problem else after[key] for key in ("seconds", "spread", "speedup")}
    return figures | {"problem": problem}
