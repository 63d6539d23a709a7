"""One measured case, and how a list of them reads as a table and as JSON."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from bench.timing import Timing


@dataclass(frozen=True)
class Row:
    section: str
    case: str
    timings: dict[str, Timing]
    """By contender. "copy" moves as many bytes, and is a limit rather than a peer."""
    elements: int | None = None
    bytes_moved: int | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        if self.elements is None:
            return self.case
        return f"{self.case}, 2^{self.elements.bit_length() - 1}"

    @property
    def speedup(self) -> float:
        """Over the fastest peer."""
        peers = (t.median for name, t in self.timings.items() if name not in ("fxcast", "copy"))
        return min(peers) / self.timings["fxcast"].median

    @property
    def share_of_copy(self) -> float | None:
        copy = self.timings.get("copy")
        return None if copy is None else copy.median / self.timings["fxcast"].median

    def to_dict(self) -> dict[str, Any]:
        timings = {
            name: {"median": timing.median, "spread": timing.spread, "samples": timing.samples}
            for name, timing in self.timings.items()
        }
        ratios = {"speedup": self.speedup, "share_of_copy": self.share_of_copy}
        return dataclasses.asdict(self) | {"timings": timings} | ratios


def table(rows: list[Row]) -> str:
    """Markdown, with a column for each contender of any row."""
    names = list(dict.fromkeys(name for row in rows for name in row.timings))
    lines = [["", *names, "vs. best peer", "of copy"], ["---"] * (len(names) + 3)]
    for row in rows:
        share = "" if row.share_of_copy is None else f"{row.share_of_copy:.0%}"
        times = (str(row.timings.get(name, "")) for name in names)
        lines.append([row.title, *times, f"{row.speedup:.2f}x", share])
    return "\n".join(map(_line, lines))


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
