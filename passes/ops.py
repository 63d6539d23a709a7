"""The ops that passes put into graphs. A kernel is passed as text, so cached graphs can name it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen import launch
from fxcast.codegen.ir import parse
from fxcast.passes import compat

_LIBRARY = torch.library.Library("fxcast", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> compat.OpOverload:
    """Register `fxcast::schema`. `torch.library.custom_op` would add microseconds to each call."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.flexible_layout,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxcast::{name}", fake, lib=_LIBRARY)
    op: compat.OpOverload = getattr(torch.ops.fxcast, name).default
    return op


def _run_fake(kernel: str, inputs: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(inputs[0], dtype=output.dtype) for output in parse(kernel).outputs]


def _run_group_fake(kernel: str, tensors: list[Tensor]) -> list[Tensor]:
    return [_run_fake(kernel, [tensor])[0] for tensor in tensors]


ROUND = define(
    "round_to(Tensor x, ScalarType dtype) -> Tensor",
    lambda x, dtype: x.to(dtype, copy=True),
    lambda x, dtype: torch.empty_like(x, dtype=dtype),
)
compat.lower_as_rounding(ROUND)

RUN = define(
    "run(str kernel, Tensor[] inputs) -> Tensor[]",
    lambda kernel, inputs: launch.run(parse(kernel), inputs),
    _run_fake,
)

RUN_GROUP = define(
    "run_group(str kernel, Tensor[] tensors) -> Tensor[]",
    lambda kernel, tensors: launch.run_group(parse(kernel), tensors),
    _run_group_fake,
)
