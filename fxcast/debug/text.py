"""How the commands' output looks. Users' text is never read as markup or as terminal codes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.text import Text

from fxcast.debug.data import Data

NOTHING_COMPILED = (
    "The program compiled nothing. Wrap the model in torch.compile(...) and call it, or name a "
    "module:factory. `fxcast numerics` works without."
)

_MOST_PARTS = 4
_WORKING_FOLDER = f"{Path.cwd()}/"  # before the program changes it
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def line(text: str = "", style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], text), style)


def heading(text: str) -> Iterator[Text]:
    yield line()
    yield line(text, "bold")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[Text]:
    """Aligned columns that are never cut or wrapped, so that paths can be searched for."""
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells if len(cells) > 1 else []:
        text = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield line(f"  {text}".rstrip(), "dim" if row is header else "")


def counted(rows: Iterable[Sequence[object]]) -> list[tuple[object, ...]]:
    """Each distinct row once, after how often it occurs."""
    return [(count, *row) for row, count in Counter(map(tuple, rows)).items()]


def tally(values: list[str]) -> str:
    return ", ".join(f"{n} {value}" for value, n in Counter(values).most_common()) or "none"


def short(source: str) -> str:
    """`file:line`, relative to the working folder or to site-packages."""
    _, found, rest = source.rpartition("site-packages/")
    return rest if found else source.removeprefix(_WORKING_FOLDER) or "-"


def with_layers_alike(entries: list[Data]) -> list[Data]:
    """The entries, with one `module` for all of a model's repeated layers."""
    names = {one["module"]: re.sub(r"(?<![^.])\d+(?=\.)", "*", one["module"]) for one in entries}
    # The few numbered parts of a Sequential are no repeats.
    stems = {name: re.sub(r"(?<![^.])\d+$", "*", name) for name in names.values()}
    siblings = Counter(stems.values())
    shown = {name: stem if siblings[stem] > _MOST_PARTS else name for name, stem in stems.items()}
    return [one | {"module": shown[names[one["module"]]] or "-"} for one in entries]


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def shares(parts: Mapping[str, float]) -> str:
    return ", ".join(f"{share:.0%} {name}" for name, share in parts.items() if share >= 0.005)


def show(lines: Iterable[Text], file: TextIO) -> None:
    """Rich leaves colour out of pipes, and wherever NO_COLOR is set."""
    Console(file=file, soft_wrap=True, highlight=False).print(Text("\n").join(lines))


def plain_text(lines: Iterable[Text]) -> str:
    return "\n".join(one.plain for one in lines)
