"""Release 0.1.0 dumped some facts only as display text. This reads them back into fields."""

from fxcast.debug.data import Data
from fxcast.passes.verdicts import Verdict

_VERDICTS = {
    "skipped": Verdict.DECLINED,
    "widened": Verdict.REWRITTEN,
    "compressed": Verdict.REWRITTEN,
    "removed": Verdict.REMOVED,
    "shared": Verdict.REMOVED,
    "fused": Verdict.FUSED,
    "left to Inductor": Verdict.LEFT_TO_INDUCTOR,
    "grouped": Verdict.GROUPED,
    "dropped region": Verdict.DROPPED,
    "folded region": Verdict.FOLDED,
}


def add_missing_fields(graph: Data) -> None:
    decisions = [one for stage in graph["stages"] for one in stage["decisions"]]
    for decision in (*decisions, *graph["regions"]):
        if "verdict" not in decision:
            decision["verdict"] = _verdict(decision["what"])
    for region in graph["regions"]:
        if "dtypes" not in region:
            region["dtypes"] = _by_device(region["precision"])
            region["dtypes_around"] = _by_device(region["around"])
    for cast in graph["casts"]:
        if "step_verdicts" not in cast:
            cast["from_dtype"], cast["to_dtype"] = cast["conversion"].split(" -> ")
            cast["step_verdicts"] = [_verdict(step.partition(":")[0]) for step in cast["steps"]]


def _verdict(what: str) -> str:
    if what.startswith("not "):
        return Verdict.DECLINED.value
    return _VERDICTS.get(what, Verdict.TRACED if " cast " in what else Verdict.ADJUSTED).value


def _by_device(precision: str) -> dict[str, str]:
    pairs = [] if precision == "off" else [part.split() for part in precision.split(", ")]
    return dict(pairs)
