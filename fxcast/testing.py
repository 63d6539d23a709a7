"""For your own tests: a function's graphs as text that is fit for a golden."""

from collections.abc import Callable, Sequence
from typing import Any

from fxcast.debug.record.summary import summarize
from fxcast.debug.text import plain_text
from fxcast.debug.views import stages
from fxcast.report import explain


def dump(
    fn: Callable[..., Any],
    /,
    *args: Any,
    stage: str | Sequence[str] = "joint-pin",
    module: str | None = None,
    **kwargs: Any,
) -> str:
    """What `fxcast dump --stage ... --module ...` prints for one call of `fn`.

    The default stage has every cast explicit, and is the last that does not depend on the machine.
    """
    run = {"graphs": [summarize(graph) for graph in explain(fn, *args, **kwargs).graphs]}
    chosen = [stage] if isinstance(stage, str) else stage
    return plain_text(stages.as_text(stages.select(run, chosen, module)))
