"""`diff`: two stages or two dumps, whatever the numbers of their nodes."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from rich.text import Text

from fxcast.debug.data import VERSION, Data
from fxcast.debug.errors import InputError
from fxcast.debug.record.folder import read_dump, reading
from fxcast.debug.text import line

_VALUE = re.compile(r"%\d+")
_DEFINITION = re.compile(r"\s*(%\d+)\b(.*?) = (\w*)")


def as_data(first: Path, second: Path) -> Data:
    if first.is_dir() != second.is_dir() and first.exists() and second.exists():
        raise InputError("compare two dump folders, or two stage files, not one of each")
    old, new = _stages(first), _stages(second)
    changes = [
        {"stage": name, "lines": lines}
        for name in old | new
        if (lines := _changed_lines(old.get(name, ""), new.get(name, "")))
    ]
    return {"version": VERSION, "compared": len(old | new), "changes": changes}


def as_text(data: Data) -> Iterator[Text]:
    previous = None
    for change in data["changes"]:
        yield line(f"== {change['stage']}", "bold")
        if change["lines"] == previous:
            yield line("as in the stage before", "dim")
            continue
        previous = change["lines"]
        yield from (line(text, "red" if text.startswith("-") else "green") for text in previous)
    yield line(f"Stages that differ: {len(data['changes'])} of {data['compared']}", "bold")


def _stages(path: Path) -> dict[str, str]:
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    with reading(path):
        if path.is_file():
            return {"the stage": path.read_text(encoding="utf-8").rstrip("\n")}
        found: dict[str, str] = {}
        for number, graph in enumerate(read_dump(path)["graphs"]):
            for stage in graph["stages"]:
                name = f"graph {number}, {stage['phase']}, {stage['name']}"
                while name in found:  # a subgraph goes through the passes too
                    name += "'"
                found[name] = stage["graph"]
        return found


def _changed_lines(old_text: str, new_text: str) -> list[str]:
    old, new = old_text.splitlines(), new_text.splitlines()
    # An operand is first known by its op and type, so that one change marks few lines. Rewiring
    # among operands that look alike shows only by their order.
    for is_exact in (False, True):
        matcher = difflib.SequenceMatcher(
            None, _canonical(old, is_exact), _canonical(new, is_exact)
        )
        lines = [
            text
            for tag, start, end, new_start, new_end in matcher.get_opcodes()
            if tag != "equal"
            for text in (
                *map("- {}".format, old[start:end]),
                *map("+ {}".format, new[new_start:new_end]),
            )
        ]
        if lines:
            return lines
    return []


def _canonical(lines: list[str], is_exact: bool) -> list[str]:
    labels: dict[str, str] = {}
    canonical = []
    for position, text in enumerate(lines):
        if defined := _DEFINITION.match(text):
            labels[defined[1]] = f"<{position if is_exact else defined[2] + defined[3]}>"
        canonical.append(_VALUE.sub(lambda found: labels.get(found[0], "%"), text))
    return canonical
