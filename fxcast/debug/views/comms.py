"""`comms`: each collective, with its dtype and bytes before and after fxcast."""

from collections.abc import Iterator

from rich.text import Text

from fxcast.debug.data import VERSION, Data, every
from fxcast.debug.text import heading, line, short, size, table

_BYTES = ("bytes_before", "bytes_after")


def as_data(run: Data) -> Data:
    def scoped(row: Data) -> Data:
        rest = {name: entry for name, entry in row.items() if name not in _BYTES}
        per_rank = {name: row[name] for name in _BYTES}
        return rest | {
            "per_rank": per_rank,
            "global": {name: row[name] * row["ranks"] for name in _BYTES},
        }

    return {
        "version": VERSION,
        "run": [scoped(row) for row in run.get("comms", ())],
        "compiled": [scoped(row) for row in every(run, "collectives")],
    }


def as_text(run: Data) -> Iterator[Text]:
    data = as_data(run)
    if not data["run"] and not data["compiled"]:
        yield line("No collectives were seen. To start several ranks: torchrun -m fxcast comms ...")
        return
    yield line("Bytes are a rank's contribution. Global is per rank times the ranks of the group.")
    columns = ("source", "collective", "ranks", "dtype", "per rank", "global")
    if data["run"]:
        yield from heading("As run, in total")
        yield from table(
            ("by", "calls", *columns), [(r["by"], r["calls"], *_cells(r)) for r in data["run"]]
        )
    if data["compiled"]:
        yield from heading("In compiled graphs, for each call of the graph")
        rows = [("backward" if r["backward"] else "forward", *_cells(r)) for r in data["compiled"]]
        yield from table(("phase", *columns), rows)


def _cells(row: Data) -> tuple[object, ...]:
    def change(before: str, after: str) -> str:
        return before if before == after else f"{before} -> {after}"

    sizes = (
        change(*(size(row[scope][name]) for name in _BYTES)) for scope in ("per_rank", "global")
    )
    dtypes = change(row["dtype_before"], row["dtype_after"])
    return short(row["source"]), row["collective"], row["ranks"], dtypes, *sizes
