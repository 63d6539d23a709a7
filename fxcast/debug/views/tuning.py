"""`tune`: the modules that went to fewer bits, and what that gains and costs."""

from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from fxcast.debug.data import Data
from fxcast.debug.text import duration, line, size, table, with_layers_alike


def as_text(data: Data) -> Iterator[Text]:
    modules, format = data["modules"], data["format"]
    measured = sum(one["work"] for one in modules if one["sensitivity"] is not None)
    chosen = sum(one["work"] for one in modules if one["format"] == format)
    if sizes := data["weights"]:
        before, after = (size(sizes[f"bytes_{when}"]) for when in ("before", "after"))
        yield line(f"Weights: {after}, from {before} in 16 bits", "bold")
    else:
        yield line(
            f"In {format}: {chosen:.0%} of the matrix work, and {chosen / (measured or 1):.0%} of "
            "what could gain by it",
            "bold",
        )
    if (speed := data["speed"]) and speed["problem"]:
        yield line(f"The speed is not measured: {speed['problem']}", "yellow")
    elif speed:
        yield line(
            f"Speed: {speed['speedup']:.2f}x that in 16 bits, at {duration(speed['seconds'])} "
            f"±{speed['spread']:.0%} for a {'forward' if sizes else 'step'}"
        )
    yield line(
        f"Loss: {data['increase']:+.2%} ± {data['margin']:.2%} on {data['batches']} batch"
        f"{'es' * (data['batches'] > 1)}, "
        f"against a budget of {100 * data['budget']:g}%"
    )
    if data["emulated"]:
        yield line(f"The plan gains no time here, since {data['emulated']}.", "yellow")
    alike = defaultdict(list)
    for one, renamed in zip(modules, with_layers_alike(modules), strict=True):
        alike[renamed["module"], one["format"], one["why"] or ""].append(one)
    rows = [
        (
            len(each),
            name if len(each) > 1 else each[0]["module"] or "-",
            own,
            f"{sum(one['work'] for one in each):.1%}",
            "-"
            if each[0]["sensitivity"] is None
            else f"{sum(one['sensitivity'] for one in each):.1%}",
            why,
        )
        for (name, own, why), each in alike.items()
    ]
    yield line()
    yield from table(("n", "module", "format", "work", "sensitivity", "why it stays"), rows)
    yield line()
