"""`explain`: regions, dtypes, casts and skips, by module and source line."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.text import Text

from fxcast.debug.summary import FATES, VERSION, Data, every
from fxcast.debug.text import (
    NOTHING_COMPILED,
    any_layer,
    counted,
    heading,
    line,
    short,
    size,
    table,
)

_FIRST_SCREEN_ROWS = 4


def cast_counts(run: Data) -> dict[str, int]:
    fates = Counter(cast["fate"] for cast in every(run, "casts"))
    return {"traced": fates.total(), **{fate: fates[fate] for fate in FATES.values()}}


def as_data(run: Data) -> Data:
    graphs = run["graphs"]
    decisions = [one for stage in every(run, "stages") for one in stage["decisions"]]
    return {
        "version": VERSION,
        "graphs": len(graphs),
        "ambient": [graph["ambient"] for graph in graphs],
        "ambient_regions": [graph.get("ambient_regions", []) for graph in graphs],
        "cast_counts": cast_counts(run),
        **{kind: every(run, kind) for kind in ("regions", "ops", "casts")},
        "graph_breaks": [graph["graph_break"] for graph in graphs if graph["graph_break"]],
        "skipped": [one for one in decisions if one["what"].startswith(("not ", "skipped"))],
        "rewritten": [one for one in decisions if one["what"] in ("widened", "compressed")],
    }


def as_text(run: Data) -> Iterator[Text]:
    if not run["graphs"]:
        yield line(NOTHING_COMPILED)
        return
    data = as_data(run)
    yield from _first_screen(data)
    if data["regions"]:
        yield from heading("Autocast regions, as written and as folded")
        rows = [
            (*_place(one), one["precision"], f"{one['what']}: {one['why']}")
            for one in data["regions"]
        ]
        yield from table(("n", "source", "module", "written", "folded"), counted(rows))
    if data["graph_breaks"]:
        yield from heading("Graph breaks")
        breaks = [
            (short(one["source"]), "inside a region" if one["in_region"] else "", one["why"])
            for one in data["graph_breaks"]
        ]
        yield from table(("n", "source", "", "why"), counted(breaks))
    yield from heading("Ops")
    ops = [
        (*_place(op), op["call"], op["precision"], op["forward"], op["backward"] or "-")
        for op in data["ops"]
    ]
    yield from table(
        ("n", "source", "module", "op", "autocast", "forward", "backward"), counted(ops)
    )
    if data["casts"]:
        yield from heading("Casts")
        yield from _cast_table(data["casts"])
    for title in ("rewritten", "skipped"):
        if data[title]:
            yield from heading(title.capitalize())
            rows = [(*_place(one), one["what"], one["why"]) for one in data[title]]
            yield from table(("n", "source", "module", "what", "why"), counted(rows))


def _first_screen(data: Data) -> Iterator[Text]:
    def tally(values: list[str]) -> str:
        return ", ".join(f"{n} {value}" for value, n in Counter(values).most_common()) or "none"

    breaks, casts = data["graph_breaks"], data["casts"]
    inside = sum(one["in_region"] for one in breaks)
    yield line(f"Graphs: {data['graphs']}; breaks: {len(breaks)}, {inside} inside a region", "bold")
    ambient = dict.fromkeys(map(_ambient, data["ambient"], data["ambient_regions"]))
    yield line(f"Caller's autocast: {'; '.join(ambient)}")
    yield line(f"Regions: {tally([one['what'].split()[0] for one in data['regions']])}")
    for phase in ("forward", "backward"):
        yield line(f"Ops, {phase}: {tally([op[phase] for op in data['ops'] if op[phase]])}")
    moved = size(sum(cast["bytes"] for cast in casts))
    yield line(
        f"Casts: {len(casts)}, moving {moved} in eager: {tally([one['fate'] for one in casts])}"
    )
    for title in ("rewritten", "skipped"):
        yield line(f"{title.capitalize()}: {tally([one['what'] for one in data[title]])}")
    if len(casts) > _FIRST_SCREEN_ROWS:
        yield from heading("Largest casts")
        largest = sorted(casts, key=lambda cast: -cast["bytes"])[:_FIRST_SCREEN_ROWS]
        rows = [
            (*_place(one), one["conversion"], size(one["bytes"]), one["fate"]) for one in largest
        ]
        yield from table(("source", "module", "cast", "bytes", "fate"), rows)


def _ambient(precision: str, regions: list[str]) -> str:
    if not regions:
        return precision
    winner, *losers = map(short, reversed(regions))
    return f"{precision}, from {winner}" + f", which wins over {', '.join(losers)}" * bool(losers)


def _cast_table(casts: list[Data]) -> Iterator[Text]:
    sizes = defaultdict(list)
    for cast in casts:
        steps = "; ".join(step for step in cast["steps"] if not step.startswith("grouped"))
        outcome = steps or "removed: it changes no value that is used"
        sizes[(*_place(cast), cast["conversion"], cast["why"], outcome)].append(cast["bytes"])
    rows = [(len(each), *key[:3], size(sum(each)), *key[3:]) for key, each in sizes.items()]
    return table(
        ("n", "source", "module", "cast", "bytes", "why it exists", "what became of it"), rows
    )


def _place(entry: Data) -> tuple[str, str]:
    return short(entry["source"]), any_layer(entry["module"])
