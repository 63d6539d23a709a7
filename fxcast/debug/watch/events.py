"""The moments at which values went wrong, and which of them are faults."""

import enum
import itertools
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from fxcast.debug.data import Data
from fxcast.debug.watch.sites import Site

FROM_A_PEER = "value from another rank"

_WIDER = "Keep this op in fp32 (torch.autocast(..., enabled=False) and .float()), or use bf16."
_MASTERS = "Keep the weights in fp32, and run the model under autocast."
_FIXES = {
    "overflow": _WIDER,
    "gradient overflow": f"Lower the loss scale, or let GradScaler choose it. {_WIDER}",
    "cast overflow": "Keep this value in fp32, use bf16, or scale or clamp it first.",
    "constant": "Do not let it reach the loss: is a label masked out?",
    "constant overflow": "Use a constant that the dtype holds, such as torch.finfo(dtype).min.",
    "saturation": "Scale the tensor into the format's range first, as fxcast.quantize does.",
    "underflow": "Keep this op in fp32, use bf16, or scale its input up.",
    "gradient underflow": "Scale the loss with torch.amp.GradScaler, or use bf16.",
    "invalid operation": "A wider dtype would not help. Clamp the input, or add an epsilon.",
    "masked row": "Every position of a row is masked. Leave one open, or mask with finfo.min.",
    "bad input": "The tensor was like this before any op. Check the data and the weights.",
    "every label is ignored": "A mean of no labels is 0/0. Skip such a batch, or truncate less.",
    FROM_A_PEER: "It came with a collective. See the faults of the other ranks.",
    "eps rounds to 0 in fp16": f"{_MASTERS} Or raise eps to 1e-4.",
    "update overflow": f"Lower the learning rate, or clip the gradients. {_MASTERS}",
    "state underflows": _MASTERS,
    "state overflows": _MASTERS,
    "updates round away": f"{_MASTERS} Or raise the learning rate.",
}
_numbers = itertools.count()


class Finding(enum.Enum):
    """What an event proved to be. The values are keys of the JSON."""

    FAULT = "faults"
    WARNING = "warnings"
    MASK = "masks"
    SKIPPED_STEP = "skipped_steps"
    HARMLESS = "harmless"


@dataclass(eq=False)
class Event:
    """One time that an op made a value that is not finite, or lost its values to zero."""

    kind: str
    op: str
    dtype: str
    site: Site
    step: int
    input_range: list[float] | None
    made: str
    """What came out, such as "inf" or "nan"."""
    parameter: str | None = None
    fusion: str | None = None
    is_scaled: bool = False
    """Whether it lies in gradients that a GradScaler checks."""
    reached: str | None = None
    """What it harmed."""
    findings: set[Finding] = field(default_factory=set)
    number: int = field(default_factory=lambda: next(_numbers))

    @property
    def place(self) -> tuple[object, ...]:
        return self.kind, self.op, self.site, self.parameter

    @property
    def may_be_a_mask(self) -> bool:
        return self.kind == "constant" or (self.made == "-inf" and self.site.phase == "forward")

    def to_dict(self) -> Data:
        names = ("kind", "op", "dtype", "step", "input_range", "made", "parameter", "fusion")
        own = {name: getattr(self, name) for name in names}
        return own | self.site.to_dict() | {"reached": self.reached, "fix": self._fix()}

    def _fix(self) -> str:
        if self.kind in ("overflow", "cast overflow") and self.site.module and self.dtype == "fp16":
            options = json.dumps({"precision": {self.site.module: "fp32"}})
            return (
                f'Use bf16, or torch.compile(model, backend="fxcast", options={options}). '
                "Its readers may need fp32 too: `fxcast numerics --plan plan.json` finds them all."
            )
        return _FIXES[self.kind]


class Events:
    """Keeps the first event of each place and kind, for each finding."""

    def __init__(self) -> None:
        self._kept: dict[Finding, dict[object, Event]] = {one: {} for one in Finding}
        self._counts: Counter[tuple[Event, Finding]] = Counter()
        self._skipped_steps: dict[object, list[int]] = defaultdict(list)
        self._awaiting_scaler: dict[object, Event] = {}

    def file(self, event: Event, finding: Finding) -> None:
        if finding not in event.findings:
            event.findings.add(finding)
            self._counts[self._kept[finding].setdefault(event.place, event), finding] += 1

    def convict(self, event: Event, reached: str) -> None:
        """The value has done harm, unless a GradScaler now skips the step."""
        if event.reached in (None, "an output"):
            event.reached = reached
        if not event.is_scaled or reached == "a weight":
            self.file(event, Finding.FAULT)
        elif Finding.SKIPPED_STEP not in event.findings:
            self._awaiting_scaler.setdefault(event.place, event)

    def end_step(self, step: int, is_handled: bool) -> None:
        for place, event in self._awaiting_scaler.items():
            if event.step == step:
                self.file(event, Finding.SKIPPED_STEP if is_handled else Finding.FAULT)
                steps = self._skipped_steps[place]
                steps[19:] = [step] * is_handled
        self._awaiting_scaler.clear()

    def to_dict(self) -> Data:
        known = {at for one in Finding if one is not Finding.HARMLESS for at in self._kept[one]}
        return {
            finding.value: [
                event.to_dict()
                | {
                    "count": self._counts[event, finding],
                    "skipped_steps": self._skipped_steps.get(event.place, []),
                }
                for event in sorted(kept.values(), key=lambda one: one.number)
                if finding is not Finding.HARMLESS or event.place not in known
            ]
            for finding, kept in self._kept.items()
        }
