"""What happened to each graph: its text and the decisions after each pass, and its code."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxcast import compat
from fxcast.debug import facts, generated
from fxcast.debug.folder import DumpFolder
from fxcast.debug.summary import summarize
from fxcast.passes import pipeline
from fxcast.passes.decision import Decision
from fxcast.passes.listing import listing, places
from fxcast.passes.pipeline import Level, Settings


@dataclass(frozen=True)
class Stage:
    """A graph as one pass left it."""

    phase: str
    """One of dynamo, joint, forward and backward."""
    name: str
    """The pass, or "input" for the graph as the phase received it."""
    graph: str
    places: list[tuple[str, str]]
    """The source line and the module of each line of `graph`."""
    decisions: list[Decision]


@dataclass
class GraphRecord:
    stages: list[Stage] = field(default_factory=list)
    calls: dict[str, dict[str, Any]] = field(default_factory=dict)
    collectives: list[dict[str, Any]] = field(default_factory=list)
    code: dict[str, str] = field(default_factory=dict)
    ambient: str = "off"
    ambient_regions: list[str] = field(default_factory=list)
    graph_break: dict[str, Any] | None = None

    def add(self, phase: str, name: str, graph: fx.Graph, decisions: list[Decision]) -> None:
        self.stages.append(Stage(phase, name, listing(graph), places(graph), decisions))
        if (phase, name) == ("dynamo", "lower"):
            self.calls = facts.calls(graph)
        elif (phase, name) == ("joint", "lower"):
            facts.add_dtypes(self.calls, graph)
            self.collectives += facts.collectives(graph, "before")
        elif (phase, name) == ("joint", "collectives"):
            self.collectives += facts.collectives(graph, "after")
        elif name == pipeline.PASS_NAMES[-1]:
            self.code |= generated.kernel_sources(graph)

    def add_inductor_code(self, phase: str, code: str) -> None:
        self.code[f"{phase}-inductor.py"] = generated.without_run_details(code)


def run_passes(
    settings: Settings, record: GraphRecord | None, level: Level, phase: str, graph: fx.Graph
) -> None:
    if record:
        record.add(phase, "input", graph, [])
    for name, decisions in pipeline.run(graph, level, settings):
        if record:
            record.add(phase, name, graph, decisions)


# Process-wide, since a program may compile on any thread.
_recordings: list[list[GraphRecord]] = []
_folders: dict[str, DumpFolder] = {}


@contextlib.contextmanager
def recording() -> Iterator[list[GraphRecord]]:
    """Collect a record of each graph that fxcast compiles meanwhile."""
    records: list[GraphRecord] = []
    _recordings.append(records)
    try:
        yield records
    finally:
        _recordings[:] = [other for other in _recordings if other is not records]


def dump_folder(path: str | os.PathLike[str]) -> DumpFolder:
    """The one writer that this process has for `path`."""
    key = os.path.realpath(path)
    if key not in _folders or not _folders[key].exists():
        _folders[key] = DumpFolder(key)
    return _folders[key]


@contextlib.contextmanager
def recorded(
    module: fx.GraphModule, dump_dir: str | os.PathLike[str] | None
) -> Iterator[GraphRecord | None]:
    """A record for the graph about to be compiled, if anyone wants one. A failure keeps it too."""
    if not _recordings and dump_dir is None:
        yield None
        return
    folder = None if dump_dir is None else dump_folder(dump_dir)
    ambient = facts.ambient_precision()
    record = GraphRecord(
        ambient=ambient,
        ambient_regions=facts.ambient_regions(),
        graph_break=facts.graph_break(module, ambient),
    )
    try:
        with compat.running_every_pass():
            yield record
    except BaseException as error:
        if compat.is_restart(error):
            record.stages.clear()  # Dynamo will trace again, and call us with a new graph
        raise
    finally:
        if record.stages:
            for records in _recordings:
                records.append(record)
            if folder:
                folder.add_graph(summarize(record))
