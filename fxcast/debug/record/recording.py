"""Makes a record of each graph that is compiled, for reports in memory and for dump folders."""

import contextlib
import os
from collections.abc import Iterator

from torch import fx

from fxcast import compat
from fxcast.debug.record import facts
from fxcast.debug.record.folder import DumpFolder
from fxcast.debug.record.graph_record import GraphRecord
from fxcast.debug.record.names import name_modules
from fxcast.debug.record.summary import summarize
from fxcast.observer import recordings
from fxcast.passes.graph.autocast_state import ThreadState

_folders: dict[str, DumpFolder] = {}


@contextlib.contextmanager
def recording() -> Iterator[list[GraphRecord]]:
    """Collect a record of each graph that fxcast compiles meanwhile."""
    records: list[GraphRecord] = []
    recordings.append(records)
    try:
        yield records
    finally:
        recordings[:] = [other for other in recordings if other is not records]


def dump_folder(path: str | os.PathLike[str]) -> DumpFolder:
    """The one writer that this process has for `path`."""
    key = os.path.realpath(path)
    if key not in _folders or not _folders[key].exists():
        _folders[key] = DumpFolder(key)
    return _folders[key]


@contextlib.contextmanager
def recorded(
    module: fx.GraphModule, dump_dir: str | os.PathLike[str] | None
) -> Iterator[GraphRecord]:
    """A record for the graph about to be compiled. A failure keeps it too."""
    folder = None if dump_dir is None else dump_folder(dump_dir)
    name_modules(module.graph)
    ambient = ThreadState.current().precision
    record = GraphRecord(
        ambient=str(ambient),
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
            for records in recordings:
                records.append(record)
            if folder:
                folder.add_graph(summarize(record))
