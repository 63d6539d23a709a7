"""`dump`: each graph after each pass, and the generated code."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from fxcast.debug.data import Data
from fxcast.debug.errors import InputError
from fxcast.debug.text import NOTHING_COMPILED, line
from fxcast.plan_file import lies_within

PHASES = ("dynamo", "joint", "partition", "forward", "backward")


def select(run: Data, stages: Sequence[str] = (), module: str | None = None) -> Data:
    """Only the named passes, phases or `phase-pass` pairs, and only the lines of one module."""
    graphs = run["graphs"]
    known = {name for graph in graphs for stage in graph["stages"] for name in _names(stage)}
    for name in stages:
        if graphs and name not in (*known, *PHASES, "code"):
            choices = sorted(one for one in known if "-" not in one)
            raise InputError(f"there is no stage {name!r}; choose from {', '.join(choices)}, code")
    modules = {place[1] for graph in graphs for place in graph["places"]}
    if graphs and module and not any(lies_within(one, module) for one in modules):
        choices = sorted({".".join(one.split(".")[:2]) for one in modules if one})[:12]
        raise InputError(
            f"no op belongs to a module {module!r}; try {', '.join(choices) or 'none'}"
        )
    return {**run, "graphs": [_select(graph, stages, module) for graph in graphs]}


def as_text(run: Data) -> Iterator[Text]:
    if not run["graphs"]:
        yield line(NOTHING_COMPILED)
    for number, graph in enumerate(run["graphs"]):
        for stage in graph["stages"]:
            yield line(f"== graph {number}, {stage['phase']}, {stage['name']}", "bold")
            yield line(stage["graph"])
            yield from (line(f"# {one['what']}: {one['why']}", "dim") for one in stage["decisions"])
        for name, code in graph["code"].items():
            yield line(f"== graph {number}, code, {name}", "bold")
            yield line(code.rstrip())


def _select(graph: Data, names: Sequence[str], module: str | None) -> Data:
    stages = [one for one in graph["stages"] if not names or set(names) & set(_names(one))]
    if module:
        stages = [_lines_of(module, stage, graph["places"]) for stage in stages]
    has_code = "code" in names or not (names or module)
    return {**graph, "stages": stages, "code": graph["code"] if has_code else {}}


def _lines_of(module: str, stage: Data, places: list[list[str]]) -> Data:
    lines = zip(stage["graph"].split("\n"), stage["places"], strict=False)
    kept = [(text, place) for text, place in lines if lies_within(places[place][1], module)]
    return {
        **stage,
        "graph": "\n".join(text for text, _ in kept),
        "places": [place for _, place in kept],
        "decisions": [one for one in stage["decisions"] if lies_within(one["module"], module)],
    }


def _names(stage: Data) -> tuple[str, ...]:
    return stage["phase"], stage["name"], f"{stage['phase']}-{stage['name']}"
