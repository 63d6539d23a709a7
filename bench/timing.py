"""The one timing loop: contenders take turns, so that a noisy moment costs them all alike."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one sample for each round."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.samples) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median

    def __str__(self) -> str:
        units = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"))
        scale, unit = next((pair for pair in units if self.median >= pair[0]), units[-1])
        return f"{self.median / scale:.2f} {unit} ±{self.spread / 2:.0%}"


def measure(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 15,
    budget: float = 30.0,
    sample_seconds: float = 0.01,
    warm_up: bool = True,
) -> dict[str, Timing]:
    """Times each contender once a round, calling a quick one enough to fill `sample_seconds`.

    A contender that has spent its `budget` of seconds sits out the rounds after the third, so a
    slow one neither holds up the run nor takes samples from the others. Pass `warm_up=False` if
    each has been called already, for instance to check its result.
    """
    names = list(contenders)
    if warm_up:
        for name in names:
            contenders[name]()

    samples: dict[str, list[float]] = {name: [] for name in names}
    calls = dict.fromkeys(names, 1)
    spent = dict.fromkeys(names, 0.0)
    # One contender leaves the caches to the next, so none may always follow the same other.
    order = random.Random(0)
    for number in range(rounds):
        for name in order.sample(names, len(names)):
            if number >= _FEWEST_ROUNDS and spent[name] >= budget:
                continue
            seconds = _time(contenders[name], calls[name])
            if number == 0 and seconds < sample_seconds:
                calls[name] = math.ceil(sample_seconds / _time(contenders[name], 1))
                seconds = _time(contenders[name], calls[name])
            spent[name] += seconds
            samples[name].append(seconds / calls[name])
    return {name: Timing(tuple(samples[name])) for name in names}


def _time(function: Callable[[], object], calls: int) -> float:
    collecting = gc.isenabled()
    gc.disable()
    try:
        _wait_for_gpu()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        _wait_for_gpu()
        return time.perf_counter() - start
    finally:
        if collecting:
            gc.enable()


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
