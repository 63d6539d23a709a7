"""`explain`: regions, dtypes, casts and skips, by module and source line."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.text import Text

from fxcast.debug.data import VERSION, Data, Fate, every
from fxcast.debug.text import (
    NOTHING_COMPILED,
    counted,
    heading,
    line,
    short,
    size,
    table,
    tally,
    with_layers_alike,
)
from fxcast.debug.views import overview
from fxcast.passes.verdicts import Verdict

_FIRST_SCREEN_ROWS = 4


def cast_counts(run: Data) -> dict[str, int]:
    fates = Counter(Fate(cast["fate"]) for cast in every(run, "casts"))
    return {"traced": fates.total(), **{fate.value: fates[fate] for fate in Fate}}


def as_data(run: Data) -> Data:
    graphs = run["graphs"]
    decisions = [one for stage in every(run, "stages") for one in stage["decisions"]]
    kept = _kept(graphs)
    return {
        "version": VERSION,
        "graphs": len(graphs),
        "coverage": run.get("coverage"),
        **overview.as_data(run),
        "ambient": [graph["ambient"] for graph in graphs],
        "ambient_regions": [graph.get("ambient_regions", []) for graph in graphs],
        "cast_counts": cast_counts(run),
        **{kind: every(run, kind) for kind in ("regions", "ops", "casts")},
        "graph_breaks": [graph["graph_break"] for graph in graphs if graph["graph_break"]],
        "skipped": [one for one in decisions if Verdict(one["verdict"]) is Verdict.DECLINED],
        "rewritten": [one for one in decisions if Verdict(one["verdict"]) is Verdict.REWRITTEN],
        "saved": [one for one in decisions if Verdict(one["verdict"]) is Verdict.SAVED],
        "kept": kept,
        "kept_bytes": sum(one["bytes"] for one in kept),
    }


def _kept(graphs: list[Data]) -> list[Data]:
    """The graphs of one model, such as those of prefill and decoding, share their copies."""
    copies = {}
    for graph in graphs:
        seen = Counter[tuple[object, ...]]()
        for one in (one for stage in graph["stages"] for one in stage["decisions"]):
            if Verdict(one["verdict"]) is Verdict.KEPT:
                place = one["source"], one["module"], one["what"], one["bytes"]
                seen[place] += 1
                copies[place, seen[place]] = one
    return list(copies.values())


def as_text(run: Data) -> Iterator[Text]:
    data = as_data(run)
    if not run["graphs"]:
        yield from list(_left_in_eager(data["coverage"])) or [line(NOTHING_COMPILED)]
        return
    for kind in ("regions", "ops", "casts", "saved", "kept", "rewritten", "skipped"):
        data[kind] = with_layers_alike(data[kind])
    if opening := list(overview.as_text(data, _totals(data["saved"]))):
        yield from (*opening, line())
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
    if data["saved"]:
        yield from heading("Saved for backward, besides inputs and outputs")
        yield from _saved_table(data["saved"])
    if data["kept"]:
        yield from heading("Kept weights")
        copies = [
            (*_place(one), one["what"], size(one["bytes"]), one["why"]) for one in data["kept"]
        ]
        yield from table(("n", "source", "module", "what", "bytes of each", "how"), counted(copies))
    for title in ("rewritten", "skipped"):
        if data[title]:
            yield from heading(title.capitalize())
            rows = [(*_place(one), one["what"], one["why"]) for one in data[title]]
            yield from table(("n", "source", "module", "what", "why"), counted(rows))


def _first_screen(data: Data) -> Iterator[Text]:
    breaks, casts = data["graph_breaks"], data["casts"]
    inside = sum(one["in_region"] for one in breaks)
    yield line(f"Graphs: {data['graphs']}; breaks: {len(breaks)}, {inside} inside a region", "bold")
    yield from _left_in_eager(data["coverage"])
    ambient = dict.fromkeys(map(_ambient, data["ambient"], data["ambient_regions"]))
    yield line(f"Caller's autocast: {'; '.join(ambient)}")
    yield line(f"Regions: {tally([one['verdict'] for one in data['regions']])}")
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


def _left_in_eager(coverage: Data | None) -> Iterator[Text]:
    for one in coverage["fallbacks"] if coverage else ():
        yield line(fallback_text(one), "red")
        yield line(f"  Cure: {one['cure']}")


def fallback_text(one: Data) -> str:
    return f"Dynamo left {one['function']} in eager, at {short(one['source'])}: {one['why']}"


def _ambient(precision: str, regions: list[str]) -> str:
    if not regions:
        return precision
    winner, *losers = map(short, reversed(regions))
    text = f"{precision}, from {winner}"
    return f"{text}, which wins over {', '.join(losers)}" if losers else text


def _cast_table(casts: list[Data]) -> Iterator[Text]:
    sizes = defaultdict(list)
    for cast in casts:
        story = zip(cast["steps"], map(Verdict, cast["step_verdicts"]), strict=True)
        steps = "; ".join(step for step, verdict in story if verdict is not Verdict.GROUPED)
        outcome = steps or "removed: it changes no value that is used"
        sizes[(*_place(cast), cast["conversion"], cast["why"], outcome)].append(cast["bytes"])
    rows = [(len(each), *key[:3], size(sum(each)), *key[3:]) for key, each in sizes.items()]
    return table(
        ("n", "source", "module", "cast", "bytes", "why it exists", "what became of it"), rows
    )


def _saved_table(saved: list[Data]) -> Iterator[Text]:
    alike = defaultdict(list)
    for one in sorted(saved, key=lambda one: -one["bytes_before"]):
        alike[(*_place(one), one["what"], one["why"])].append(one)
    rows = [(len(each), *key[:3], *_totals(each), key[3]) for key, each in alike.items()]
    return table(("n", "source", "module", "what", "before", "after", "why"), rows)


def _totals(saved: list[Data]) -> list[str]:
    return [size(sum(one[f"bytes_{when}"] for one in saved)) for when in ("before", "after")]


def _place(entry: Data) -> tuple[str, str]:
    return short(entry["source"]), entry["module"]
