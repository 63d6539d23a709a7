"""`fxcast.watch` for a window of a framework's steps."""

import contextlib
import os
import sys

from fxcast.debug.record.folder import rank
from fxcast.debug.run.peers import with_peers
from fxcast.watching import NumericsReport, watch


class Window:
    """Watches `steps` steps from step `start` on, and prints the report to stderr.

    With `dump_dir`, it also saves a dump there. `report` has the report once the window has opened.
    """

    def __init__(
        self, start: int = 0, steps: int = 10, dump_dir: str | os.PathLike[str] | None = None
    ) -> None:
        if type(start) is not int or type(steps) is not int or start < 0 or steps < 1:
            raise ValueError(
                f"fxcast: a window starts at a step from 0 on and has at least 1, "
                f"but start={start!r} and steps={steps!r}"
            )
        self.report: NumericsReport | None = None
        self._steps, self._dump_dir = range(start, start + steps), dump_dir
        self._open: contextlib.ExitStack | None = None

    def step_begins(self, step: int) -> None:
        if step in self._steps and not self._open:
            self._open = contextlib.ExitStack()
            self.report = self._open.enter_context(watch(step))

    def steps_ended(self, count: int) -> None:
        if count >= self._steps.stop:
            self.close()

    def close(self) -> None:
        if not (self._open and self.report):
            return
        self._open.close()
        self._open, run = None, with_peers(self.report.run())
        self.report = NumericsReport(lambda: run)
        if self._dump_dir is not None:
            self.report.save(self._dump_dir)
        if not rank() or self.report.faults:
            print(self.report, file=sys.stderr)
