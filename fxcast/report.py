"""`fxcast.explain`: what the passes did to a function's graphs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fxcast import compat
from fxcast.debug.data import VERSION
from fxcast.debug.record.graph_record import GraphRecord
from fxcast.debug.record.recording import recording
from fxcast.debug.record.summary import summarize
from fxcast.debug.run.coverage import Coverage
from fxcast.debug.text import plain_text
from fxcast.debug.views import explanation
from fxcast.debug.views.page import as_frame
from fxcast.passes.decision import Decision


@dataclass(frozen=True)
class Report:
    """The graphs that were compiled. `str` gives what `fxcast explain` prints."""

    graphs: list[GraphRecord]
    coverage: Coverage = field(default_factory=Coverage)

    def decisions(self) -> Iterator[Decision]:
        return (one for graph in self.graphs for stage in graph.stages for one in stage.decisions)

    def cast_counts(self) -> dict[str, int]:
        """How many casts eager runs as ops of their own, and what became of them."""
        return explanation.cast_counts(self._run())

    def to_dict(self) -> dict[str, Any]:
        """What `fxcast explain --json` prints."""
        return explanation.as_data(self._run())

    def __str__(self) -> str:
        return plain_text(explanation.as_text(self._run()))

    def _repr_html_(self) -> str:
        return as_frame(self._run())

    def _run(self) -> dict[str, Any]:
        graphs = [summarize(graph) for graph in self.graphs]
        return {"version": VERSION, "graphs": graphs, "coverage": self.coverage.to_dict()}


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
    coverage = Coverage()
    with recording() as records, coverage.counting():
        yield Report(records, coverage)
