"""`numerics`: where values first went wrong, and how close the others came."""

import math
from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from fxcast.debug.data import VERSION, Data
from fxcast.debug.errors import InputError
from fxcast.debug.text import heading, line, short, table

_FAULTS_SHOWN = 3
_ROWS = 8
_POINTS = 5


def as_data(run: Data) -> Data:
    if "numerics" not in run:
        raise InputError(
            "this dump has no numerics; make one with: fxcast numerics -o DIR script.py"
        )
    plan = {"plan": run["plan"]} if "plan" in run else {}
    return {"version": VERSION, **run["numerics"], **plan}


def as_text(run: Data) -> Iterator[Text]:
    data = as_data(run)
    yield from _findings(data, run)
    yield from _no_faults(data)
    if "results" in data:
        yield from _headroom(data)
    casts = data["casts"]
    # Older dumps know the headroom of casts alone.
    nearest = [] if "results" in data else sorted(casts, key=_room)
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


def plan_of(run: Data) -> Data:
    if "plan" not in run:
        raise InputError("this dump has no plan; give --plan the program in its place")
    plan: Data = run["plan"]
    return plan


def plan_as_text(run: Data) -> Iterator[Text]:
    plan = plan_of(run)
    if plan["precision"]:
        yield from heading(f"The plan puts {plan['fp32_share']:.1%} of the matrix work in fp32")
        rows = ((name or "(the model)", format) for name, format in plan["precision"].items())
        yield from table(("module", "format"), rows)
    else:
        yield from heading("The plan is empty: no overflow was seen that fp32 in a module cures")
    for one in plan["uncured"][:_FAULTS_SHOWN]:
        yield line(
            f"The plan does not cure {_place(one)}. It only widens the fp16 ops of modules, and "
            "none that writes in place.",
            "yellow",
        )


def _findings(data: Data, run: Data) -> Iterator[Text]:
    faults, warnings, unwatched = (data.get(key, []) for key in ("faults", "warnings", "unwatched"))
    if not faults and unwatched:
        yield line("Not all was watched, so there may be faults.", "bold yellow")
    elif not faults:
        yield line(f"No fault was seen. Training steps: {data['steps']}", "bold green")
    # One optimizer's fault strikes many parameters alike.
    distinct: dict[object, Data] = {}
    for number, fault in enumerate(faults):
        distinct.setdefault(fault["kind"] if fault["phase"] == "optimizer" else number, fault)
    shown = list(distinct.values())[:_FAULTS_SHOWN]
    for number, fault in enumerate(shown):
        yield from _fault(fault, "Then" if number else "First fault", run)
    if len(faults) > len(shown):
        yield line(f"And {len(faults) - len(shown)} more; --json lists them.")
    for kind in dict.fromkeys(one["kind"] for one in warnings):
        alike = [one for one in warnings if one["kind"] == kind]
        first, more = alike[0], len(alike) - _ROWS
        yield line(
            f"Warning: {kind} in {first['dtype']}, in the step of {first['op']}", "bold yellow"
        )
        yield from (line(f"  {one['parameter']}: {one['made']}") for one in alike[:_ROWS])
        yield from [line(f"  And {more} more; --json lists them.")] * (more > 0)
        yield line(f"  Fix: {first['fix']}")
    for what in unwatched:
        yield line(f"Not watched: {what}", "yellow")


def _fault(fault: Data, title: str, run: Data) -> Iterator[Text]:
    on_rank = f"on rank {fault['rank']}, " if "rank" in fault else ""
    where = f"{_place(fault)}, {on_rank}step {fault['step']}"
    yield line(f"{title}: {fault['kind']} at {where}", "bold red")
    yield line(f"    {_code(fault['source'], run)}")
    if fault.get("caller"):
        yield line(f"  Called from {short(fault['caller'])}: {_code(fault['caller'], run)}")
    op, seen = f"{fault['op']} in {fault['dtype']}", fault["input_range"]
    if fault["phase"] == "optimizer":
        yield line(f"  In the optimizer step, {op} gave {fault['made']}.")
        yield line(f"  The parameter is {fault['parameter']}.")
    else:
        inputs = " from inputs in [{:.4g}, {:.4g}]".format(*seen) if seen else ""
        reached = f" It reached {fault['reached']}." if fault.get("reached") else ""
        yield line(f"  In the {fault['phase']}, {op}{inputs} gave {fault['made']}.{reached}")
    if fault["fusion"]:
        yield line(f"  {fault['fusion']}")
    yield line(f"  Fix: {fault['fix']}")
    for result in run["numerics"].get("results", []):
        is_its = all(result[key] == fault[key] for key in ("source", "module", "phase", "op"))
        if is_its and len(result["history"]) > 1:
            yield line(f"  Its largest value by step: {_history(result)}")


def _code(source: str, run: Data) -> str:
    file, _, number = source.rpartition(":")
    lines = run.get("sources", {}).get(file, "").split("\n")
    return "".join(lines[int(number or 1) - 1 :][:1]).strip()


def _no_faults(data: Data) -> Iterator[Text]:
    for one in data["skipped_steps"][:_FAULTS_SHOWN]:
        steps = ", ".join(map(str, one["skipped_steps"]))
        yield line(
            f"Not a fault: GradScaler skipped steps {steps} after an overflow at {_place(one)}"
        )
    for source in dict.fromkeys(short(one["source"]) for one in data["masks"]):
        yield line(f"Not a fault: the -inf from {source} is a mask")
    harmless = dict.fromkeys(
        (one["made"], short(one["source"])) for one in data.get("harmless", [])
    )
    for made, source in list(harmless)[:_FAULTS_SHOWN]:
        yield line(f"Not a fault: the {made} from {source} reached nothing")


def _headroom(data: Data) -> Iterator[Text]:
    # Scales take 8-bit results and gradients near their limits on purpose.
    tables = defaultdict(list)
    for one in sorted(data["results"], key=_room):
        is_scaled = data["is_scaled"] and one["phase"] == "backward"
        kind = "Scaled gradients" if is_scaled else "16-bit results"
        tables[kind if one["dtype"] in ("fp16", "bf16") else "8-bit results"].append(one)
    for kind, results in sorted(tables.items()):
        yield from heading(f"{kind} nearest to overflow, of {len(results)}")
        rows = [
            (*_cells(one), one["op"], one["dtype"], _times(one["headroom"]), _history(one))
            for one in results[: _ROWS if kind == "16-bit results" else _FAULTS_SHOWN]
        ]
        header = ("source", "module", "phase", "op", "dtype", "headroom", "largest value by step")
        yield from table(header, rows)


def _room(entry: Data) -> float:
    return float(entry["headroom"] or math.inf)


def _times(headroom: float | None) -> str:
    return f"{headroom:.3g}x" if headroom else "-"


def _history(result: Data) -> str:
    """The first step, and the peak of each of a few runs of steps."""
    first, *rest = result["history"]
    length = -(-len(rest) // (_POINTS - 1)) or 1
    runs = (rest[at : at + length] for at in range(0, len(rest), length))
    points = [first, *(max(run, key=lambda point: point[1]) for run in runs)]
    return ", ".join(f"{step}: {largest:.3g}" for step, largest in points)


def _place(event: Data) -> str:
    return short(event["source"]) + (f" in {event['module']}" if event["module"] else "")


def _cells(entry: Data) -> tuple[str, str, str]:
    return short(entry["source"]), entry["module"] or "-", entry["phase"]


def _cast_row(cast: Data) -> tuple[str, ...]:
    return (
        *_cells(cast),
        cast["conversion"],
        f"{cast['largest']:.4g}",
        _times(cast["headroom"]),
        f"{cast['flushed']:.2%}",
    )
