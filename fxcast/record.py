"""What happened to one graph: its text and the decisions after each pass."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from fxcast.passes.decision import Decision
from fxcast.passes.listing import listing


@dataclass(frozen=True)
class Stage:
    """A graph as one pass left it."""

    phase: str
    """One of dynamo, joint, forward and backward."""
    name: str
    """The pass, or "input" for the graph as the phase received it."""
    graph: str
    decisions: list[Decision]


@dataclass
class GraphRecord:
    stages: list[Stage] = field(default_factory=list)

    def add(self, phase: str, name: str, graph: fx.Graph, decisions: list[Decision]) -> None:
        self.stages.append(Stage(phase, name, listing(graph), decisions))


# Process-wide, since a program may compile on any thread.
_recordings: list[list[GraphRecord]] = []


@contextlib.contextmanager
def recording() -> Iterator[list[GraphRecord]]:
    """Collect a record of each graph that fxcast compiles meanwhile."""
    records: list[GraphRecord] = []
    _recordings.append(records)
    try:
        yield records
    finally:
        _recordings[:] = [other for other in _recordings if other is not records]


def start_record() -> GraphRecord | None:
    """A record for the graph now being compiled, if anyone wants one."""
    if not _recordings:
        return None
    record = GraphRecord()
    for records in _recordings:
        records.append(record)
    return record
