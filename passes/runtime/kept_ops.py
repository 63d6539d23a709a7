"""The ops that read the weights which the option "weights" keeps."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.custom_ops import define
from fxcast.codegen.formats import dtype_name
from fxcast.codegen.gpu import kept as gpu_kept
from fxcast.codegen.products.hardware import Hardware, this_cpu, this_gpu
from fxcast.codegen.products.table import Kernel, Right, kernel_for
from fxcast.codegen.quant.scheme import INT4, SCHEMES, Scheme
from fxcast.passes import compat


def _product(
    rows: Tensor, weight: Tensor, scales: Any, factors: Any, bias: Any, *how: Any
) -> Tensor:
    scale_dtype = None if scales is None else scales.dtype
    multiply = _chosen(rows.is_cpu, rows.shape, rows.dtype, weight.dtype, scale_dtype, *how)
    return multiply(rows.contiguous(), weight, scales, factors, bias)  # type: ignore[no-any-return]


def kept_scheme(stored: torch.dtype, hadamard: bool) -> Scheme:
    if stored == torch.int32:
        return INT4
    return replace(SCHEMES.get(dtype_name(stored), Scheme.plain(stored)), hadamard=hadamard)


def kept_kernel(
    on: Hardware,
    dtype: torch.dtype,
    right: Scheme,
    rows: int,
    depth: int,
    quantizes_from: int | None,
) -> Kernel:
    left = Scheme.plain(dtype) if quantizes_from is None or rows < quantizes_from else right
    return kernel_for(on, left, right, Right.KEPT, rows, depth)


@functools.lru_cache(maxsize=1024)
def _chosen(
    is_cpu: bool,
    shape: torch.Size,
    dtype: torch.dtype,
    stored: torch.dtype,
    scale_dtype: torch.dtype | None,
    columns: int,
    hadamard: bool,
    quantizes_from: int | None,
) -> Any:
    right, count = kept_scheme(stored, hadamard), math.prod(shape[:-1])
    hardware = this_cpu() if is_cpu else this_gpu()
    kernel = kept_kernel(hardware, dtype, right, count, shape[-1], quantizes_from)
    like = torch.empty(*shape[:-1], columns, dtype=dtype, device="meta")
    return kernel.run(like, shape[-1], right, scale_dtype)


KEPT_PRODUCT = define(
    "kept_product(Tensor rows, Tensor weight, Tensor? scales, Tensor? factors, Tensor? bias,"
    " int columns, bool hadamard, int? quantizes_from) -> Tensor",
    _product,
    lambda rows, weight, scales, factors, bias, columns, *_: rows.new_empty(
        (*rows.shape[:-1], columns)
    ),
    torch.Tag.needs_contiguous_strides,
)
"""It asks the table in each call. From `quantizes_from` rows on, the rows go to 8 bits too."""


def _groups(
    rows: Tensor, weight: Tensor, scales: Tensor, factors: Any, ends: Tensor, columns: int
) -> Tensor:
    rows, ends = rows.contiguous(), ends.contiguous()
    if not rows.is_cpu:
        return gpu_kept.multiply(rows, weight, scales, factors, None, columns, ends)
    result, stops = rows.new_empty(len(rows), columns), ends.tolist()
    matrices = zip(
        [0, *stops], stops, *(x.chunk(len(stops)) for x in (weight, scales)), strict=False
    )
    for begin, end, *matrix in matrices:
        if begin < end:
            result[begin:end] = _product(
                rows[begin:end], *matrix, factors, None, columns, False, None
            )
    return result


KEPT_GROUPS = define(
    "kept_groups(Tensor rows, Tensor weight, Tensor scales, Tensor? factors, Tensor ends,"
    " int columns) -> Tensor",
    _groups,
    lambda rows, *rest: rows.new_empty((rows.shape[0], rest[-1])),
    torch.Tag.needs_contiguous_strides,
)
"""As torch's `grouped_mm`: each run of rows up to one of the int32 `ends` has its own matrix.

The matrices are laid out as one tall weight, so their outputs must divide by `STACK_MULTIPLE`.
"""

STACK_MULTIPLE = 32


def by_stack(rows: Tensor, *weight: Any, ends: Tensor | None, columns: int) -> Tensor:
    """Without `ends`, `rows` has a batch for each matrix, as in `bmm`."""
    if ends is not None:
        *codes, factors = weight
        if factors is not None and not rows.is_cpu:  # so that Inductor fuses this
            rows, factors = (rows * factors).to(rows.dtype), None
        return KEPT_GROUPS(rows, *codes, factors, ends, columns)  # type: ignore[no-any-return]
    count, each, _ = rows.shape
    ends = torch.arange(1, count + 1, dtype=torch.int32, device=rows.device) * each
    return by_stack(rows.flatten(0, 1), *weight, ends=ends, columns=columns).view(
        count, each, columns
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
