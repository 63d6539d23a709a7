"""The plan file that a command writes. It replaces an earlier plan, and no other file."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.text import Text

from fxcast.debug.errors import InputError
from fxcast.debug.record.folder import rank
from fxcast.debug.text import line
from fxcast.plan_file import plan_text, read_plan


class PlanOutput:
    def __init__(self, path: Path) -> None:
        """Checks the path at once, since the run may be long."""
        self._shown, self._path = path, path.expanduser().absolute()
        folder = self._path.parent
        if self._path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(
                f"cannot write the plan to {path}; name a file in a folder that exists"
            )
        try:
            read_plan(self._path if self._path.is_file() and self._path.stat().st_size else None)
        except ValueError:
            raise InputError(f"{path} is not a plan of fxcast's; choose another file") from None

    def write(self, plan: Mapping[str, str]) -> None:
        try:
            if not rank():
                self._path.write_text(plan_text(plan), encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"cannot write {self._shown}: {error.strerror}; the plan is {plan}"
            ) from None

    def how_to_use(self, of_weights: bool = False) -> Iterator[Text]:
        options = {**({"weights": "int8"} if of_weights else {}), "precision": str(self._shown)}
        yield line(f"Wrote {self._shown}. To use it:")
        if of_weights:
            yield line(f"    fxcast.shrink(model, 'int8', precision={str(self._shown)!r})", "bold")
            yield line("Or, for inference under autocast or in 16 bits:")
        call = "model.compile(" if of_weights else "model = torch.compile(model, "
        yield line(f"    {call}backend='fxcast', options={options})", "bold")
