"""Warns if the first call of a compiled model ran mostly in eager, which frameworks hide."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from fxcast.debug.run.coverage import Coverage
from fxcast.debug.views.explanation import fallback_text


def warning_of_eager(compiled: Callable[..., Any]) -> Callable[..., Any]:
    is_first = True

    @functools.wraps(inspect.unwrap(compiled))  # Lightning looks one level down for a signature
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        if not is_first:
            return compiled(*args, **kwargs)
        is_first, coverage = False, Coverage()
        with coverage.counting():
            result = compiled(*args, **kwargs)
        seen = coverage.to_dict()
        if seen["fallbacks"] and seen["in_eager"] and seen["compiled_share"] < 0.5:
            innermost = seen["fallbacks"][-1]
            warnings.warn(
                f"fxcast: only {seen['compiled_share']:.0%} of the model's matrix work was "
                f"compiled. {fallback_text(innermost)}. {innermost['cure']}",
                stacklevel=2,
            )
        return result

    return call
