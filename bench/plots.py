"""A picture of each section's rows."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.row import Row

_COLUMNS = 4


def plot(rows: list[Row], path: Path) -> None:
    """A panel for each case: bandwidth by size if it has several sizes, and else times as bars."""
    cases = list(dict.fromkeys(row.case for row in rows))
    names = dict.fromkeys(name for row in rows for name in row.timings)
    colors = {name: f"C{number}" for number, name in enumerate(names)}
    across, down = min(len(cases), _COLUMNS), -(-len(cases) // _COLUMNS)
    figure = Figure(figsize=(4 * across, 3 * down), layout="constrained")
    for number, case in enumerate(cases, start=1):
        axes = figure.add_subplot(down, across, number, title=case)
        sizes = [row for row in rows if row.case == case]
        if len(sizes) > 1:
            _draw_bandwidth(axes, sizes, colors)
        else:
            timings = sizes[0].timings
            milliseconds = [1e3 * timing.median for timing in timings.values()]
            axes.bar(list(timings), milliseconds, color=[colors[name] for name in timings])
            axes.set_ylabel("ms")
    figure.savefig(path)


def _draw_bandwidth(axes: Axes, rows: list[Row], colors: dict[str, str]) -> None:
    for name in rows[0].timings:
        speeds = [row.bytes_moved / row.timings[name].median / 1e9 for row in rows]
        axes.plot([row.elements for row in rows], speeds, ".-", color=colors[name], label=name)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="elements", ylabel="GB/s read plus written")
    axes.legend(fontsize="small")
