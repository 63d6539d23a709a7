"""The steps by which a plan narrows modules, and the longest run of them within a budget."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from fxcast.debug.tune.replay import Playback, Rounding

_MOST_TRIALS = 7
_STANDARD_ERRORS = 2


class Step(NamedTuple):
    module: str
    rounding: Rounding
    harm: float
    """The variance that it adds to a batch's relative loss."""
    gain: float
    """In time or in bytes."""


class Trial(NamedTuple):
    steps: int
    increase: float
    margin: float
    """By how much the increase may differ on other batches."""


def ranked(steps: list[Step]) -> list[Step]:
    """By harm over gain. A module's own steps keep their order."""
    costs, latest = {}, dict[str, float]()
    for step in steps:
        own = max(step.harm / step.gain, latest.get(step.module, 0))
        costs[step] = latest[step.module] = own
    return sorted(steps, key=costs.__getitem__)


def largest_within(
    budget: float,
    steps: list[Step],
    replay: Playback,
    plain: list[float],
    progress: Callable[[str], None],
) -> Trial:
    """A bisection that tries all steps first."""
    best, too_many, count = Trial(0, 0.0, 0.0), len(steps) + 1, len(steps)
    for _ in range(_MOST_TRIALS):
        if count == best.steps:
            break
        trial = _attempt(steps[:count], replay, plain)
        progress(f"{count} of {len(steps)} steps: loss {trial.increase:+.2%} ± {trial.margin:.2%}")
        if trial.increase + trial.margin <= budget:
            best = trial
        else:
            too_many = count
        count = (best.steps + too_many) // 2
    return best


def _attempt(steps: list[Step], replay: Playback, plain: list[float]) -> Trial:
    losses = replay.losses({one.module: one.rounding for one in steps})
    changes = [loss / before - 1 for loss, before in zip(losses, plain, strict=True)]
    # Few batches say little of their own spread, so the sensitivities give a floor.
    predicted = sum(one.harm for one in steps)
    variance = max(predicted, statistics.variance(changes) if len(changes) > 1 else 0)
    margin = _STANDARD_ERRORS * math.sqrt(variance / len(changes))
    return Trial(len(steps), statistics.mean(changes), margin)
