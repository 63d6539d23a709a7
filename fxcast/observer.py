"""What the debugger hears of a compilation. Without a report, none of the debugger is loaded."""

from collections.abc import Callable
from typing import Any

from torch import fx

from fxcast.passes.decision import Decision
from fxcast.passes.graph.halves import Halves

recordings: list[list[Any]] = []
"""Each gets a record of every graph. Process-wide, since a program may compile on any thread."""

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

wrappers: list[Callable[[fx.GraphModule], Wrapper]] = []
"""Each sees a Dynamo graph before any pass, and gives the wrapper of its compiled form."""


class Observer:
    """Hears of each step in the compilation of one graph. This one ignores them all."""

    def start(self, phase: str, graph: fx.Graph | Halves) -> None:
        """The passes of a phase are about to run."""

    def add(
        self, phase: str, name: str, graph: fx.Graph | Halves, decisions: list[Decision]
    ) -> None:
        """The pass `name` has run."""

    def finish(self, phase: str, graph: fx.Graph | Halves) -> None:
        """The last pass of a phase has run."""

    def add_declined(self, decision: Decision) -> None:
        """A rewrite of Inductor's own was kept from running."""

    def add_inductor_code(self, phase: str, code: str) -> None:
        """Inductor has generated the forward or the backward."""

    def counting(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in the place of the compiled graph."""
        return compiled
