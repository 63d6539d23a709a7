"""Makes a function an op of the namespace `fxcast`, which graphs can call."""

from collections.abc import Callable
from typing import Any

import torch

from fxcast.codegen.compat import OpOverload

_LIBRARY = torch.library.Library("fxcast", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    layout: torch.Tag = torch.Tag.flexible_layout,
    *tags: torch.Tag,
) -> OpOverload:
    """`torch.library.custom_op` would add microseconds to each call."""
    name = _LIBRARY.define(schema, tags=(layout, *tags))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxcast::{name}", fake, lib=_LIBRARY)
    op: OpOverload = getattr(torch.ops.fxcast, name).default
    return op


def define_composite(schema: str, run: Callable[..., Any]) -> OpOverload:
    """An op that tracers see through. A function would keep its graph out of torch's cache."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    op: OpOverload = getattr(torch.ops.fxcast, name).default
    return op
