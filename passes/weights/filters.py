"""Keeps the filters of a 2-D convolution.

A batch norm after it stays. Folded into the filters, it would magnify their rounding wherever a
channel's variance is small.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxcast.passes import compat
from fxcast.passes.context import Context
from fxcast.passes.graph.calls import add_call
from fxcast.passes.graph.nodes import example
from fxcast.passes.runtime.kept_ops import KEPT_CONVOLUTION
from fxcast.passes.weights.editor import Editor
from fxcast.passes.weights.forms import Filters, OneDNNLayout
from fxcast.passes.weights.sources import Weights


class Convolution(NamedTuple):
    """The arguments of `conv2d`."""

    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1


def convolution_of(call: fx.Node, weights: Weights) -> Convolution | None:
    if call.target is not torch.conv2d:
        return None
    found = Convolution(*call.args, **call.kwargs)  # type: ignore[arg-type]
    shape = example(found.input).shape
    is_plain = (
        all(type(size) is int for sizes in found[3:] for size in _pair(sizes))
        and all(map(weights.is_parameter, filter(None, (found.weight, found.bias))))
        and len(shape) == 4
        and all(map(compat.example_size, shape))
    )
    return found if is_plain else None


def keep_filters(editor: Editor, call: fx.Node, of: Convolution, context: Context) -> None:
    traced, weights = example(call), editor.weights
    dtype, layout = traced.dtype, _layout_of(traced)
    stride, padding, dilation = map(_pair, (of.stride, of.padding, of.dilation))
    packing = None
    if traced.is_cpu and context.machine.has_onednn:
        computed = torch.float32 if dtype in context.machine.emulated else dtype
        shape = tuple(map(compat.example_size, example(of.input).shape))
        packing = OneDNNLayout(computed, (padding, stride, dilation, of.groups), shape)
    parts = weights.found[of.weight], weights.found[of.bias] if of.bias else None
    why = "packed for oneDNN" if packing else "channels last"
    weight, *rest = editor.request(call, Filters(dtype, packing), parts, why)
    bias, x = rest[0] if rest else None, editor.cast(call, of.input, dtype)
    if packing:
        x = editor.cast(call, x, packing.dtype)
        result = add_call(call, KEPT_CONVOLUTION, x, weight, bias, *packing.geometry, layout)
        result = editor.cast(call, result, dtype)
    else:
        result = add_call(call, torch.conv2d, x, weight, bias, *of[3:])
        result = add_call(call, "contiguous", result, memory_format=layout)
    editor.replace(call, result)


def _pair(sizes: Any) -> tuple[Any, ...]:
    return (tuple(sizes) * 2)[:2] if isinstance(sizes, list | tuple) else (sizes, sizes)


def _layout_of(images: Tensor) -> torch.memory_format:
    # With one channel or one pixel, both layouts are dense and differ only in their strides.
    _, channel, _, pixel = map(compat.example_size, images.stride())
    return torch.channels_last if channel < pixel else torch.contiguous_format
