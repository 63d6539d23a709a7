"""The moments at which values went wrong, and which of them are faults."""

from dataclasses import asdict, dataclass, field

from fxcast.debug.data import Data

_WIDER = "Keep this op in fp32 (torch.autocast(..., enabled=False) and .float()), or use bf16."
_FIXES = {
    "overflow": _WIDER,
    "gradient overflow": f"Lower the loss scale, or let GradScaler choose it. {_WIDER}",
    "cast overflow": "Keep this value in fp32, use bf16, or scale or clamp it first.",
    "constant overflow": "Use a constant that the dtype holds, such as torch.finfo(dtype).min.",
    "saturation": "Scale the tensor into the format's range first, as fxcast.quantize does.",
    "underflow": "Keep this op in fp32, use bf16, or scale its input up.",
    "gradient underflow": "Scale the loss with torch.amp.GradScaler, or use bf16.",
    "invalid operation": "A wider dtype would not help. Clamp the input, or add an epsilon.",
    "masked row": "Every position of a row is masked. Leave one open, or mask with finfo.min.",
    "bad input": "The tensor was like this before any op. Check the data and the weights.",
}


@dataclass(eq=False)
class Event:
    """An op that made a value that is not finite, or that lost its values to zero."""

    kind: str
    op: str
    dtype: str
    source: str
    module: str
    phase: str
    step: int
    input_range: list[float] | None
    made: str
    """What came out, such as "inf" or "nan"."""
    verdict: str = "fault"
    """Or "mask", "constant" or "skipped step". -inf is a fault until a softmax absorbs it."""
    fusion: str | None = None
    count: int = 1
    skipped_steps: list[int] = field(default_factory=list)

    def to_dict(self) -> Data:
        return asdict(self) | {"fix": _FIXES.get(self.kind)}


class Events:
    """Keeps one event for each place and kind, in order of first occurrence."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, ...], Event] = {}
        self._pending: list[Event] = []

    def add(self, event: Event) -> Event:
        """The event that is kept for this place."""
        key = (event.kind, event.op, event.source, event.module, event.phase)
        kept = self._kept.setdefault(key, event)
        if kept is not event:
            kept.count += 1
        return kept

    def await_scaler(self, event: Event) -> None:
        """An overflow of scaled gradients is no fault, if the scaler then skips the step."""
        if event not in self._pending:
            self._pending.append(event)

    def end_step(self, step: int, skipped: bool, scale: float | None) -> None:
        # At a scale of 1 the gradients themselves are too large, and skipping cannot mend that.
        is_handled = skipped and scale is not None and scale > 1
        for event in self._pending:
            is_new = event.verdict == "skipped step" or event.step == step
            if is_handled and is_new:
                event.verdict = "skipped step"
                event.skipped_steps = [*event.skipped_steps[:19], step]
            elif is_new:
                event.verdict, event.step = "fault", step
        self._pending.clear()

    def with_verdict(self, verdict: str) -> list[Data]:
        found = (event for event in self._kept.values() if event.verdict == verdict)
        return [event.to_dict() for event in sorted(found, key=lambda event: event.step)]
