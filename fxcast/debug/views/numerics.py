"""`numerics`: where values first went wrong, and how close the others came."""

import math
from collections.abc import Iterator

from rich.text import Text

from fxcast.debug.data import VERSION, Data
from fxcast.debug.errors import InputError
from fxcast.debug.text import heading, line, short, table

_FAULTS_SHOWN = 3
_ROWS = 8


def as_data(run: Data) -> Data:
    if "numerics" not in run:
        raise InputError(
            "this dump has no numerics; make one with: fxcast numerics -o DIR script.py"
        )
    return {"version": VERSION, **run["numerics"]}


def as_text(run: Data) -> Iterator[Text]:
    data = as_data(run)
    faults = data["faults"]
    if not faults:
        yield line(f"No fault was seen. Training steps: {data['steps']}", "bold green")
    for number, fault in enumerate(faults[:_FAULTS_SHOWN]):
        yield from _fault(fault, "Then" if number else "First fault", run)
    if len(faults) > _FAULTS_SHOWN:
        yield line(f"And {len(faults) - _FAULTS_SHOWN} more; --json lists them.")
    for one in data["skipped_steps"][:_FAULTS_SHOWN]:
        steps = ", ".join(map(str, one["skipped_steps"]))
        yield line(
            f"Not a fault: GradScaler skipped steps {steps} after an overflow at {_place(one)}"
        )
    for source in dict.fromkeys(short(one["source"]) for one in data["masks"]):
        yield line(f"Not a fault: the -inf from {source} is a mask")

    casts = data["casts"]
    nearest = sorted(casts, key=lambda cast: cast["headroom"] or math.inf)[:_ROWS]
    flushing = sorted((one for one in casts if one["flushed"]), key=lambda cast: -cast["flushed"])
    for title, chosen in (("nearest to overflow", nearest), ("that flush most to zero", flushing)):
        if chosen:
            yield from heading(f"Casts {title}, of {len(casts)}")
            header = ("source", "module", "phase", "cast", "largest", "headroom", "flushed to zero")
            yield from table(header, map(_cast_row, chosen[:_ROWS]))
    if data["errors"]:
        yield from heading("Ops with the largest error against fp32, on the same inputs")
        rows = [
            (*_cells(one), one["op"], one["dtype"], f"{one['error']:.1e}") for one in data["errors"]
        ]
        yield from table(("source", "module", "phase", "op", "dtype", "error"), rows[:_ROWS])


def _fault(fault: Data, title: str, run: Data) -> Iterator[Text]:
    yield line(f"{title}: {fault['kind']} at {_place(fault)}, step {fault['step']}", "bold red")
    file, _, number = fault["source"].rpartition(":")
    for text in run.get("sources", {}).get(file, "").split("\n")[int(number or 1) - 1 :][:1]:
        yield line(f"    {text.strip()}")
    inputs = (
        " from inputs in [{:.4g}, {:.4g}]".format(*fault["input_range"])
        if fault["input_range"]
        else ""
    )
    op = f"{fault['op']} in {fault['dtype']}"
    yield line(f"  In the {fault['phase']}, {op}{inputs} gave {fault['made']}.")
    if fault["fusion"]:
        yield line(f"  {fault['fusion']}")
    yield line(f"  Fix: {fault['fix']}")


def _place(event: Data) -> str:
    return short(event["source"]) + (f" in {event['module']}" if event["module"] else "")


def _cells(entry: Data) -> tuple[str, str, str]:
    return short(entry["source"]), entry["module"] or "-", entry["phase"]


def _cast_row(cast: Data) -> tuple[str, ...]:
    headroom = f"{cast['headroom']:.3g}x" if cast["headroom"] else "-"
    return (
        *_cells(cast),
        cast["conversion"],
        f"{cast['largest']:.4g}",
        headroom,
        f"{cast['flushed']:.2%}",
    )
