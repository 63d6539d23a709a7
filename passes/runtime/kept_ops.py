"""The ops that read the weights which the option "weights" keeps."""

from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.cpu import kept as cpu_kept
from fxcast.codegen.gpu import kept as gpu_kept
from fxcast.passes import compat
from fxcast.passes.runtime.ops import define


def _empty_product(
    rows: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, columns: int, *_: Any
) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], columns))


_OPERANDS = "Tensor rows, Tensor weight, Tensor? scales, Tensor? bias, int columns"

KEPT_PRODUCT = define(
    f"kept_product({_OPERANDS}, bool is_mixed, int? quantizes_from) -> Tensor",
    cpu_kept.multiply,
    _empty_product,
    torch.Tag.needs_contiguous_strides,
)
"""From `quantizes_from` rows on, the rows go to 8 bits too. For a GPU, a pass replaces it."""

DECODING_PRODUCT = define(
    f"decoding_product({_OPERANDS}) -> Tensor",
    gpu_kept.multiply,
    _empty_product,
    torch.Tag.needs_contiguous_strides,
)


def _convolution(x: Tensor, *arguments: Any) -> Tensor:
    result = compat.ONEDNN_CONVOLUTION(x, *arguments[:-1], *_NOTHING_AFTER)
    return _empty_convolution(x, *arguments).copy_(result)


def _empty_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    layout: torch.memory_format,
) -> Tensor:
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)]
    sides = [(x.shape[2 + at] + 2 * padding[at] - spans[at]) // stride[at] + 1 for at in (0, 1)]
    shape = x.shape[0], weight.shape[0], *sides
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _lower_convolution(*arguments: Any) -> Any:
    return compat.lowering_of(compat.ONEDNN_CONVOLUTION)(*arguments[:-1], *_NOTHING_AFTER)


# oneDNN could apply the ReLU that follows, but its ReLU turns NaN into 0.
_NOTHING_AFTER: tuple[object, ...] = "none", [], ""

KEPT_CONVOLUTION = define(
    "kept_convolution(Tensor x, Tensor weight, Tensor? bias, int[] padding, int[] stride,"
    " int[] dilation, int groups, MemoryFormat layout) -> Tensor",
    _convolution,
    _empty_convolution,
)
"""The graph sees eager's `layout`. Where no reader needs that, Inductor leaves channels last."""
compat.register_lowering(KEPT_CONVOLUTION, _lower_convolution)
