"""The lines that open `explain`: what was compiled, in which formats, and what was left alone."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rich.text import Text

from fxcast.debug.data import Data
from fxcast.debug.text import line, shares, size, tally, with_layers_alike
from fxcast.passes.verdicts import Verdict

_LARGEST = 3
_WRAPPER = textwrap.TextWrapper(100, "  ", " " * 7, break_long_words=False, break_on_hyphens=False)
_IN_EAGER = "it ran in eager"


def work_by_format(graphs: Iterable[tuple[int, list[Data]]]) -> dict[str, int]:
    """The forward's multiplications, from how often each graph has run, and its ops."""
    work = Counter[str]()
    for runs, ops in graphs:
        for op in ops:
            work[op["forward"]] += op.get("work", 0) * max(runs, 1)
    return dict((+work).most_common())


def as_data(run: Data) -> Data:
    """The shares are of all the forward's matrix work, in eager too."""
    coverage, graphs = run.get("coverage") or {}, run["graphs"]
    work = work_by_format((one.get("runs", 1), one["ops"]) for one in graphs)
    compiled = coverage.get("compiled_share")
    unit = (1 if compiled is None else compiled) / (sum(work.values()) or 1)
    left = [one | {"why": _IN_EAGER} for one in coverage.get("in_eager", ())]
    formats = {name: one * unit for name, one in work.items()}
    formats |= {"eager": sum(one["share"] for one in left)} if left else {}
    for graph in graphs:
        left += _declined(graph, unit * max(graph.get("runs", 1), 1))
    return {"formats": formats, "left_alone": _largest(left)}


def _declined(graph: Data, unit: float) -> Iterator[Data]:
    whys: dict[tuple[str, str], str] = {}
    for stage in graph["stages"]:
        for one in stage["decisions"] if stage["name"] in ("scaled", "keep") else ():
            if Verdict(one["verdict"]) is Verdict.DECLINED:
                whys.setdefault((one["source"], one["module"]), one["why"])
    for op in graph["ops"]:
        why = whys.get((op["source"], op["module"])) or whys.get(("", ""))
        if why and op.get("work") and op["forward"] in ("fp32", "bf16", "fp16"):
            yield {"module": op["module"], "share": op["work"] * unit, "why": why}


def _largest(left: list[Data]) -> list[Data]:
    alike = defaultdict(list)
    for one in with_layers_alike(left):
        # A stack of layers that was not compiled, such as an encoder, is one thing.
        module = one["module"].partition(".*")[0] if one["why"] == _IN_EAGER else one["module"]
        alike[module, one["why"]].append(one)
    groups = [
        {"module": module, "share": sum(one["share"] for one in each), "why": why}
        for (module, why), each in alike.items()
    ]
    return sorted(groups, key=lambda one: -one["share"])[:_LARGEST]


def as_text(data: Data, saved: list[str]) -> Iterator[Text]:
    """`data` is that of `explain`, and `saved` are the bytes before and after."""
    if data["coverage"] and (share := data["coverage"]["compiled_share"]) is not None:
        style = "bold red" if share < 0.5 else "bold"
        yield line(f"Compiled: {share:.0%} of the forward's matrix work", style)
    if data["formats"]:
        yield line(f"Products: {shares(data['formats'])}", "bold")
    if data["kept"]:
        kinds = tally([one["what"] for one in data["kept"]])
        yield line(f"Kept: {size(data['kept_bytes'])}, {kinds}", "bold")
    if data["saved"]:
        yield line("Saved for backward: {} before, {} after".format(*saved), "bold")
    if data["left_alone"]:
        yield line("Left alone, by share of the work:", "bold")
    for one in data["left_alone"]:
        text = f"{one['share']:4.0%} {one['module']}: {one['why']}"
        yield from map(line, _WRAPPER.wrap(text))
