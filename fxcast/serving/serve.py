"""`serve`, which `fxcast.frameworks.transformers` exports."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxcast.codegen.quant.scheme import WEIGHT_SCHEMES
from fxcast.layers import bare_model
from fxcast.options import snapshot
from fxcast.plan_file import format_named
from fxcast.serving import generation
from fxcast.serving.opening import open_model
from fxcast.shrinking import shrink

_WITHOUT_EFFECT = ("matmul", "scaling", "matmul_min_size", "activations", "wire")


def serve(
    model: nn.Module | str | os.PathLike[str],
    weights: str | None = "int4",
    calibration: Iterable[Any] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    warm_up: bool = False,
) -> Any:
    """Shrinks a model of transformers or PEFT in place, and makes its `generate` fast.

    `weights` is "int4", "int8" or "e4m3", which are lossy, or None to leave them as they are.
    `calibration` is as in `fxcast.shrink`, and `options` are the backend's. With `warm_up` the
    usual graphs are compiled now, and not by the first request.
    """
    formats = ["keep", *WEIGHT_SCHEMES]
    format = "keep" if weights is None else format_named(weights, "'weights'", formats)
    rest = _checked(options or {})
    precision = rest.pop("precision", None)
    if format == "keep" and (precision or calibration is not None):
        raise ValueError("fxcast: 'precision' and 'calibration' need a lossy format in 'weights'")
    served: Any = open_model(model) if isinstance(model, str | os.PathLike) else model
    served = bare_model(served, "serve")
    inner = served.get_base_model() if hasattr(served, "get_base_model") else served
    if not (hasattr(inner, "can_generate") and inner.can_generate()):
        raise TypeError(
            f"fxcast: a {type(inner).__name__} has no `generate` of transformers; use "
            "`fxcast.shrink` and `torch.compile(model, backend='fxcast')` for it"
        )
    served.eval()
    if format != "keep":
        shrink(served, format, calibration, precision)
    if inner.generation_config.cache_implementation in ("static", "hybrid", "sliding_window"):
        inner.generation_config.cache_implementation = None
    generation.install(inner, rest)
    if warm_up:
        _warm_up(served, inner)
    return served


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if "weights" in options:
        raise ValueError(
            "fxcast: `serve` takes the format as its argument `weights`, not as an option"
        )
    rest = snapshot(options)
    if idle := [name for name in _WITHOUT_EFFECT if rest.pop(name, None) is not None]:
        warnings.warn(f"fxcast: {idle[0]!r} has no effect in `serve`", stacklevel=3)
    return rest


def _warm_up(served: Any, inner: Any) -> None:
    if inner.main_input_name != "input_ids":
        raise ValueError("fxcast: 'warm_up' needs a model that reads text; send it one request")
    ids = torch.ones(1, 16, dtype=torch.long, device=inner.device)
    few = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
    served.generate(input_ids=ids, attention_mask=ids, **few)
