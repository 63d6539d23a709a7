"""`fxcast.explain`: what the passes did to a function's graphs, read from their decisions."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fxcast import compat
from fxcast.passes.decision import Decision, TracedCast
from fxcast.record import GraphRecord, recording

_FATES = {
    "removed": "removed",
    "shared": "removed",
    "fused": "in fxcast kernels",
    "left to Inductor": "left to Inductor",
}


@dataclass(frozen=True)
class Report:
    """The records of the graphs of one call."""

    graphs: list[GraphRecord]

    def decisions(self) -> Iterator[Decision]:
        return (one for graph in self.graphs for stage in graph.stages for one in stage.decisions)

    def cast_counts(self) -> dict[str, int]:
        """How many casts eager runs as ops of their own, and what became of them."""
        fates: dict[TracedCast, str] = {}
        for decision in self.decisions():
            if decision.cast and decision.cast.reason != "internal":
                known = fates.get(decision.cast, "removed")
                fates[decision.cast] = _FATES.get(decision.what, known)
        counts = Counter(fates.values())
        return {"traced": len(fates), **{fate: counts[fate] for fate in _FATES.values()}}

    def to_dict(self) -> dict[str, Any]:
        fields = ("node", "source", "module", "what", "why")
        decisions = [{name: getattr(one, name) for name in fields} for one in self.decisions()]
        return {"version": 1, "casts": self.cast_counts(), "decisions": decisions}

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {fate}" for fate, count in self.cast_counts().items())
        tally = Counter((one.source, one.what, one.why) for one in self.decisions())
        lines = [f"{source}: {what} ({n}): {why}" for (source, what, why), n in tally.items()]
        return "\n".join([f"Graphs: {len(self.graphs)}. Casts: {counts}.", *lines])


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile `fn` with fxcast, call it once, and report what became of its casts.

    To explain other options, pass the result of `torch.compile`. Dynamo's in-memory cache is
    cleared first, since a graph that is already compiled would show nothing.
    """
    torch.compiler.reset()
    compiled = fn if compat.is_compiled(fn) else torch.compile(fn, backend="fxcast")
    with explaining() as report:
        compiled(*args, **kwargs)
    return report


@contextlib.contextmanager
def explaining() -> Iterator[Report]:
    """A report that grows by each graph that fxcast compiles inside the `with` block."""
    with recording() as records:
        yield Report(records)
