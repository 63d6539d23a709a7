"""The ops of 8-bit products that ATen lacks. Both operands have their sum along the rows."""

import functools
import warnings

import torch
from torch import Tensor

from fxcast.codegen.cpu import packed
from fxcast.codegen.scaling import decode
from fxcast.passes import compat
from fxcast.passes.runtime.ops import define


@functools.cache
def warn_of_emulation(why: str) -> None:
    warnings.warn(
        f"fxcast: {why}. The operands are quantized and then multiplied in fp32, so this run "
        "shows the accuracy of 8 bits, and not their speed.",
        stacklevel=2,
    )


def _emulated(
    left: Tensor,
    right: Tensor,
    left_scales: Tensor,
    right_scales: Tensor,
    ends: Tensor | None,
    why: str,
) -> Tensor:
    warn_of_emulation(why)  # here, since a cached graph meets no pass
    result = _empty(left, right, torch.float32).zero_()
    if not (left.numel() and right.numel()):
        return result
    left, right = decode(left, left_scales), decode(right, right_scales).mT
    if ends is None:
        return torch.matmul(left, right, out=result)
    stops = ends.tolist()
    for start, stop, matrix in zip([0, *stops], stops, right, strict=False):
        torch.mm(left[start:stop], matrix, out=result[start:stop])
    return result


def _empty(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[-2]), dtype=dtype)


def _blockwise(
    left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    return compat.scaled_mm(left, right.t(), left_scales, right_scales.t(), out_dtype=dtype)


def _to_codes(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


_OPERANDS = "Tensor left, Tensor right, Tensor left_scales, Tensor right_scales"

EMULATED = define(
    f"emulated_product({_OPERANDS}, Tensor? ends, str why) -> Tensor",
    _emulated,
    lambda left, right, *_: _empty(left, right, torch.float32),
)
"""With `ends`, each run of the left rows is multiplied by its own right matrix."""

BLOCKWISE = define(
    f"blockwise_product({_OPERANDS}, ScalarType dtype) -> Tensor",
    _blockwise,
    lambda left, right, *rest: _empty(left, right, rest[-1]),
    torch.Tag.needs_exact_strides,
)
"""`_scaled_mm` tells block scales by their strides, which Inductor's own call does not keep."""

PACK = define(
    "pack(Tensor matrix, bool transposed, bool is_right, bool by_row, bool is_mixed)"
    " -> (Tensor, Tensor)",
    lambda matrix, transposed, *how: packed.pack(matrix.t() if transposed else matrix, *how),
    lambda matrix, transposed, *_: packed.empty_operand(matrix.t() if transposed else matrix),
)

PACKED_PRODUCT = define(
    f"packed_product({_OPERANDS}, Tensor? bias, ScalarType dtype) -> Tensor",
    packed.multiply,
    lambda left, _, rows, columns, bias, dtype: left.new_empty(
        (rows.shape[0], columns.shape[0]), dtype=dtype
    ),
    torch.Tag.needs_contiguous_strides,
)

TO_CODES = define(
    "to_codes(Tensor x, ScalarType dtype) -> Tensor",
    _to_codes,
    lambda x, dtype: torch.empty_like(x, dtype=dtype),
)
"""A cast to fp8 of values that are in range, which Inductor may therefore do in its own kernel."""
compat.register_lowering(TO_CODES, compat.lower_cast)
