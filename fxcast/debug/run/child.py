"""Runs the user's program once more, in a new process that starts as this one did."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fxcast.debug.data import Data

Tell = Callable[[Data], None]

_FOLDER, _ENVIRONMENT = Path.cwd(), dict(os.environ)  # before the program changes them

# The first entry of the path would be the working folder, whose files could hide a library.
_START = "import sys; sys.path[0] = sys.argv[1]; import fxcast.debug.run.child as c; c.main()"


class Outcome(NamedTuple):
    told: list[Data]
    problem: str | None


def run_child(
    job: Callable[..., int], *arguments: Any, show: Callable[[int], None] = lambda _: None
) -> Outcome:
    """Calls `job(tell, *arguments)` for its exit status. `show` hears how often it has told."""
    with tempfile.TemporaryDirectory() as name:
        told, log = Path(name) / "told", Path(name) / "log"
        (Path(name) / "job").write_bytes(pickle.dumps((job, arguments)))
        told.touch()
        how: Any = {"cwd": _FOLDER, "env": {"PYTHONHASHSEED": "0", **_ENVIRONMENT}}
        with log.open("wb") as output:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen([sys.executable, "-c", _START, name], **how, **streams)
        try:
            while (status := _status_of(process)) is None:
                show(told.read_bytes().count(b"\n"))
        finally:
            process.kill()
        entries = [json.loads(one) for one in told.read_bytes().split(b"\n")[:-1]]
        return Outcome(entries, _problem(status, log.read_text(errors="replace")))


def _status_of(process: "subprocess.Popen[bytes]") -> int | None:
    try:
        return process.wait(1)
    except subprocess.TimeoutExpired:
        return None


def _problem(status: int, log: str) -> str | None:
    if status == -signal.SIGKILL:
        return "it was killed, as happens when memory runs out"
    if status < 0:
        return f"it crashed with {signal.Signals(-status).name}"
    _, has_a_trace, trace = log.rpartition("Traceback (most recent call last):")
    lines = [one for one in trace.splitlines() if one.strip() and not one[0].isspace()]
    said = lines[0 if has_a_trace else -1] if lines else ""
    if status and any(one in said.lower() for one in ("memoryerror", "allocate memory")):
        return f"it ran out of memory: {said}"
    return f"it ended with status {status}: {said}".removesuffix(": ") if status else None


def main() -> None:
    folder = Path(sys.argv[1])
    job, arguments = pickle.loads((folder / "job").read_bytes())
    with (folder / "told").open("w") as file:
        sys.exit(job(lambda entry: print(json.dumps(entry), file=file, flush=True), *arguments))
