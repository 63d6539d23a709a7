"""A graph's record as plain data, in the shape that docs/command.md describes."""

import linecache
from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxcast.record import GraphRecord

Data = dict[str, Any]

VERSION = 1
"""Of the JSON that commands print, and of dump folders."""

FATES = {
    "removed": "removed",
    "shared": "removed",
    "fused": "in fxcast kernels",
    "left to Inductor": "left to Inductor",
}


def summarize(record: "GraphRecord") -> Data:
    decisions = [decision for stage in record.stages for decision in stage.decisions]
    places: dict[tuple[str, str], int] = {}
    stages = [
        {
            "phase": stage.phase,
            "name": stage.name,
            "graph": stage.graph,
            "places": [places.setdefault(place, len(places)) for place in stage.places],
            "decisions": [_line(one) | {"node": one.node} for one in stage.decisions],
        }
        for stage in record.stages
    ]
    return {
        "ambient": record.ambient,
        "ambient_regions": record.ambient_regions,
        "graph_break": record.graph_break,
        "regions": [_line(one) | asdict(one.region) for one in decisions if one.region],
        "ops": list(record.calls.values()),
        "casts": _casts(decisions),
        "collectives": _collectives(record.collectives),
        "stages": stages,
        "places": [list(place) for place in places],
        "code": record.code,
        "sources": sources_of([source for source, _ in places]),
    }


def every(run: Data, kind: str) -> list[Data]:
    """The entries of one kind from all graphs, each with its graph's number."""
    return [{"graph": n, **one} for n, graph in enumerate(run["graphs"]) for one in graph[kind]]


def sources_of(lines: list[str]) -> dict[str, str]:
    """The text of each file that some `file:line` names."""
    files = dict.fromkeys(line.rpartition(":")[0] for line in lines if line)
    return {file: "".join(linecache.getlines(file)) for file in files}


def _line(decision: Any) -> Data:
    return {name: getattr(decision, name) for name in ("source", "module", "what", "why")}


def _casts(decisions: list[Any]) -> list[Data]:
    """Each cast that eager runs as an op of its own, with all that was decided about it."""
    stories = defaultdict(list)
    for decision in decisions:
        if decision.cast and decision.cast.reason != "internal":
            stories[decision.cast].append(decision)
    casts = []
    for cast, (first, *rest) in stories.items():
        fates = [FATES[one.what] for one in rest if one.what in FATES]
        steps = dict.fromkeys(f"{one.what}: {one.why}" for one in rest)
        place = {"source": first.source, "module": first.module, "why": first.why}
        # A cast that is never heard of again was skipped by a later one, or by Inductor.
        casts.append(place | asdict(cast) | {"fate": (fates or ["removed"])[-1], "steps": [*steps]})
    return casts


def _collectives(seen: list[Data]) -> list[Data]:
    """What each call sent before the passes, and what it sends after them."""
    rows: dict[tuple[str, bool], Data] = {}
    for one in seen:
        kept = {name: one[name] for name in ("source", "module", "collective", "ranks", "backward")}
        row = rows.setdefault(
            (one["call"], one["backward"]), kept | {"bytes_before": 0, "bytes_after": 0}
        )
        # The gather that ends an all-reduce returns the sums; it is no further contribution.
        if not (row["collective"] == "all_reduce" and one["collective"].startswith("all_gather")):
            row[f"bytes_{one['when']}"] += one["bytes"]
            row[f"dtype_{one['when']}"] = one["dtype"]
    return [row for row in rows.values() if "dtype_before" in row and "dtype_after" in row]
