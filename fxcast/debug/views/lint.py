"""`lint`: habits that cost precision or time. Each rule is a function of a run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from fxcast.debug.data import VERSION, Data, every
from fxcast.debug.errors import InputError
from fxcast.debug.text import NOTHING_COMPILED, line, short
from fxcast.passes.verdicts import Reason

Found = Iterator[tuple[Data, str]]
"""Entries that have a source line, each with what is wrong there."""

_16_BIT = ("bf16", "fp16")
_FP8 = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
_REDUCING = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor")
_REDUCTIONS = ("sum", "nansum", "mean", "prod", "norm", "linalg_vector_norm", "var", "std", "dot")
_SCANS = ("cumsum", "cumprod")
_LONG = 4096


@dataclass(frozen=True)
class Rule:
    code: str
    severity: str
    find: Callable[[Data], Found]
    fix: str


def _redundant_nesting(run: Data) -> Found:
    for region in every(run, "regions"):
        # An empty region has no source, and may be one that Dynamo reopened after a break.
        if region["source"] and region["dtypes"] and region["dtypes"] == region["dtypes_around"]:
            yield region, f"this region repeats the one around it ({region['around']})"


def _overriding_region(run: Data) -> Found:
    for region in every(run, "regions"):
        inner, outer = region["dtypes"], region["dtypes_around"]
        if region["source"] and any(
            outer.get(device, dtype) != dtype for device, dtype in inner.items()
        ):
            yield region, f"this region's {region['precision']} overrides {region['around']}"


def _is_loss(op: Data) -> bool:
    is_scalar = op["call"] in _REDUCTIONS and op["elements_out"] == 1 and op["backward"]
    return op["call"].endswith("_loss") or "cross_entropy" in op["call"] or bool(is_scalar)


def _low_precision_loss(run: Data) -> Found:
    for op in every(run, "ops"):
        if op["forward"] in _16_BIT and _is_loss(op):
            yield op, f"the loss {op['call']} is computed in {op['forward']}"


def _long_reduction(run: Data) -> Found:
    for op in every(run, "ops"):
        length = op["elements_in"] // (1 if op["call"] in _SCANS else max(op["elements_out"], 1))
        is_long = op["call"] in _REDUCTIONS + _SCANS and length >= _LONG
        if is_long and op["forward"] in _16_BIT and not _is_loss(op):
            yield op, f"{op['call']} over {length} elements gives {op['forward']}"


def _round_trip(run: Data) -> Found:
    for cast in every(run, "casts"):
        first, back = cast["from_dtype"], cast["to_dtype"]
        is_written = Reason(cast["reason"]) is Reason.USER and not cast["backward"]
        # A round trip through fp8 is how quantization is simulated.
        if is_written and cast["undoes_users_cast"] and first not in _FP8:
            yield cast, f"a value goes from {back} to {first} and straight back"


def _no_scaler(run: Data) -> Found:
    training = run.get("training") or {}
    if training.get("steps") and not training["scaled"]:
        in_fp16 = [op for op in every(run, "ops") if op["backward"] == "fp16"]
        for op in in_fp16[:1]:
            yield op, "gradients are computed in fp16, and no GradScaler scales the loss"


def _fp8_arithmetic(run: Data) -> Found:
    for one in (*every(run, "collectives"), *run.get("comms", ())):
        if one["collective"] in _REDUCING and one["dtype_before"] in _FP8:
            yield one, f"{one['collective']} is given {one['dtype_before']} tensors"


RULES = (
    Rule("FX001", "warning", _redundant_nesting, "Remove the inner region."),
    Rule(
        "FX002",
        "warning",
        _overriding_region,
        "Use one dtype, or drop dtype= to inherit the outer.",
    ),
    Rule("FX003", "error", _low_precision_loss, "Call .float() on the loss's input."),
    Rule("FX004", "warning", _long_reduction, "Pass dtype=torch.float32, or call .float() first."),
    Rule("FX005", "warning", _round_trip, "Remove both casts, unless the rounding is the point."),
    Rule("FX006", "error", _no_scaler, "Use torch.amp.GradScaler, or bf16."),
    Rule(
        "FX007",
        "error",
        _fp8_arithmetic,
        "Reduce a wider tensor with fxcast.distributed and wire=.",
    ),
)


def codes_for(names: Sequence[str]) -> set[str]:
    """The rules that `--fail-on` names: by code, or as all of a severity or worse."""
    groups = {rule.code: {rule.code} for rule in RULES}
    groups["error"] = {rule.code for rule in RULES if rule.severity == "error"}
    groups["warning"] = groups["any"] = {rule.code for rule in RULES}
    asked = [name for names_given in names for name in names_given.split(",")]
    for name in asked:
        if name not in groups:
            raise InputError(f"--fail-on does not know {name!r}; choose from {', '.join(groups)}")
    return {code for name in asked for code in groups[name]}


def as_data(run: Data) -> Data:
    findings: dict[tuple[str, str], Data] = {}
    for rule in RULES:
        for entry, message in rule.find(run):
            finding = {"code": rule.code, "severity": rule.severity, "message": message}
            place = {"source": entry["source"], "module": entry.get("module", "")}
            findings.setdefault((rule.code, entry["source"]), finding | place | {"fix": rule.fix})
    return {"version": VERSION, "graphs": len(run["graphs"]), "findings": list(findings.values())}


def as_text(run: Data) -> Iterator[Text]:
    findings = as_data(run)["findings"]
    for one in findings:
        style = "red" if one["severity"] == "error" else "yellow"
        yield line(
            f"{short(one['source'])}: {one['code']} {one['severity']}: {one['message']}", style
        )
        yield line(f"  Fix: {one['fix']}")
    yield line(f"Findings: {len(findings)}" if run["graphs"] else NOTHING_COMPILED, "bold")
