"""What every command does: obtains a run, saves it, prints a view of it, and exits."""

import contextlib
import functools
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from fxcast.debug.data import Data
from fxcast.debug.errors import InputError
from fxcast.debug.record.folder import DumpFolder, rank, read_dump, reading
from fxcast.debug.run.program import Program
from fxcast.debug.text import NOTHING_COMPILED, line, show

FOUND, BAD_INPUT = 1, 2


class Invocation:
    """One command's way from its arguments to its output and exit status."""

    def __init__(self, as_json: bool) -> None:
        self.status, self._as_json = 0, as_json
        self._damage: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self._stdout = own_stream(1)
        own_stream(2)
        if as_json:
            # By descriptor and for good, since C code, children and exit handlers print too.
            os.dup2(2, 1)

    def obtain(
        self,
        target: list[str],
        is_module: bool,
        autocast: str | None,
        output: Path | None,
        steps: int | None,
        select: Callable[[Data], Data] = lambda run: run,
        **how: Any,
    ) -> Data:
        """The run that `target` names or makes, saved if that was asked."""
        path = Path(target[0])
        if not is_module and path.is_dir():
            if output and output.resolve() == path.resolve():
                raise InputError(f"-o would replace the dump in {path}; choose another folder")
            self._damage = reading(path)
            with reading(path):
                run = select(read_dump(path))
            folder = DumpFolder(output) if output else None
        else:
            program = Program(target[0], target[1:], is_module, autocast)
            program.check()
            folder = DumpFolder(output) if output else None  # before the run, which may be long
            from fxcast.debug.run.gather import gather
            from fxcast.debug.run.widening import verified

            run, self.status = gather(program, steps=steps, progress=progress, **how)
            if "plan" in run and rank() is None:
                run["plan"] = verified(run, program, steps, progress)
            try:
                run = select(run)
            except InputError:
                _save(run, folder)  # a mistyped filter loses nothing
                raise
        _save(run, folder)
        return run

    def warn_if_empty(self, run: Data) -> None:
        """The text says so itself, and JSON has no place for it."""
        if self._as_json and not run["graphs"]:
            progress(NOTHING_COMPILED)

    def finish(
        self,
        data: Callable[[], Data],
        text: Callable[[], Iterable[Text]],
        fails: Callable[[Data], object] = lambda _: False,
    ) -> None:
        with self._damage:
            found = data()
            lines = [] if self._as_json else list(text())
            failed = fails(found)
        for stream in (sys.__stdout__, sys.stdout):  # the program's text comes first
            with contextlib.suppress(AttributeError, ValueError, OSError):
                stream.flush()  # type: ignore[union-attr]
        with contextlib.suppress(BrokenPipeError):
            if rank() and found.get("faults"):
                show([line(f"Rank {rank()}:", "bold"), *text()], own_stream(2))
            elif not rank() and self._as_json:
                print(json.dumps(found, indent=1), file=self._stdout, flush=True)
            elif not rank():
                show(lines, self._stdout)
        raise typer.Exit(self.status or (FOUND if failed else 0))


def _save(run: Data, folder: DumpFolder | None) -> None:
    if folder:
        folder.add_all(run)


def progress(message: str) -> None:
    if not rank():
        show([line(f"fxcast: {message}", "dim")], own_stream(2))


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that moves it. Without a terminal there is only the title."""
    console = Console(file=own_stream(2))
    if not console.is_terminal:
        progress(f"running {title}")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(line(title).plain[:60], total=total)
        yield lambda done: bar.update(task, completed=done)


@functools.cache
def own_stream(descriptor: int) -> TextIO:
    """Standard output or error as the command got it. The program may close or replace its own."""
    try:
        return os.fdopen(os.dup(descriptor), "w", errors="backslashreplace")
    except OSError:
        return io.StringIO()
