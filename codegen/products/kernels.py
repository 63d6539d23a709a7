"""The ways to multiply two quantized operands, in plain torch. Passes trace them into graphs.

A result may be padded, and may have another dtype than the call asks for.
"""

import functools
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxcast.codegen import compat
from fxcast.codegen.cpu import packed
from fxcast.codegen.custom_ops import define
from fxcast.codegen.gpu.ops import INT8_PRODUCT
from fxcast.codegen.ir import parse
from fxcast.codegen.products.hardware import Hardware, Has
from fxcast.codegen.quant.reference import dequantize, padded
from fxcast.codegen.quant.scheme import BLOCK, Scheme


class Operand(NamedTuple):
    """Matrices whose rows run along the product's sum."""

    codes: Tensor
    scales: Tensor
    scheme: Scheme
    rows: int
    """How many there were before any padding."""


class Call(NamedTuple):
    hardware: Hardware
    dtype: torch.dtype
    is_forward: bool
    """Then sums may be fast. A gradient's long ones need full precision."""
    bias: Tensor | None = None
    ends: Tensor | None = None
    """Each run of the left rows up to one of these has its own right matrix."""
    why_emulated: str | None = None


def in_packed_kernel(a: Operand, b: Operand, call: Call) -> Tensor:
    return PACKED_PRODUCT(a.codes, b.codes, a.scales, b.scales, call.bias, call.dtype)  # type: ignore[no-any-return]


def in_triton(a: Operand, b: Operand, call: Call) -> Tensor:
    scales = (one.scales.expand(one.codes.shape[0], 1).contiguous() for one in (a, b))
    return INT8_PRODUCT(a.codes.contiguous(), b.codes.contiguous(), *scales, call.bias, call.dtype)  # type: ignore[no-any-return]


def in_int_mm(a: Operand, b: Operand, call: Call) -> Tensor:
    span = packed.LONGEST_INT32_SUM
    parts = int((a.codes.shape[1] + span - 1) // span)  # a guard, if it is dynamic
    pairs = [[a.codes, b.codes]]
    if parts > 1:
        pairs = [[one[:, at * span : (at + 1) * span] for one in pairs[0]] for at in range(parts)]
    sums = [_int32_sums(*map(Tensor.contiguous, pair)).float() for pair in pairs]
    # The lesser scale comes first, so that nothing overflows unless the result does.
    scales, is_less = (a.scales, b.scales.T), a.scales < b.scales.T
    lesser, greater = torch.where(is_less, *scales), torch.where(is_less, *scales[::-1])
    return sum(sums[1:], sums[0]) * lesser * greater


def _int32_sums(left: Tensor, right: Tensor) -> Tensor:
    if any(guard_or_false(size == 1) for size in (*left.shape, right.shape[0])):
        # On the CPU, `_int_mm` misreads the strides of such an operand. A GPU's are padded.
        return (left.int()[:, None] * right.int()).sum(2)
    return compat.int_mm(left, right.T)


def in_scaled_mm(a: Operand, b: Operand, call: Call) -> Tensor:
    is_limited = a.scheme.block[0] == 1 and Has.CUBLAS_SCALES not in call.hardware.has
    operands = *_for_cublas(a, b), a.scales.contiguous(), b.scales.T.contiguous(), call.bias, None
    return compat.scaled_mm(
        *operands, torch.bfloat16 if is_limited else call.dtype, call.is_forward
    )


def in_scaled_grouped_mm(a: Operand, b: Operand, call: Call) -> Tensor:
    scales = (one.scales.squeeze(-1).contiguous() for one in (a, b))
    operands = *_for_cublas(a, b), *scales, call.ends, None, None
    return compat.scaled_grouped_mm(*operands, torch.bfloat16, call.is_forward)


def with_block_scales(a: Operand, b: Operand, call: Call) -> Tensor:
    left, right = (
        one.scales.contiguous() if one.scheme.block[0] == BLOCK else one.scales.T.contiguous().T
        for one in (a, b)
    )
    return _BLOCKWISE(*_for_cublas(a, b), left, right.T, call.dtype)  # type: ignore[no-any-return]


def with_mx_scales(a: Operand, b: Operand, call: Call) -> Tensor:
    def swizzled(scales: Tensor) -> Tensor:
        """cuBLAS reads tiles of 128 x 4 scales, with rows that are 32 apart side by side."""
        tiles: Tensor = padded(scales, (128, 4)).unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32))
        return tiles.permute(0, 3, 2, 1, 4).flatten()

    return _MX(*_for_cublas(a, b), swizzled(a.scales), swizzled(b.scales), call.dtype)  # type: ignore[no-any-return]


def emulated(a: Operand, b: Operand, call: Call) -> Tensor:
    return _EMULATED(a.codes, b.codes, a.scales, b.scales, call.ends, call.why_emulated)  # type: ignore[no-any-return]


def _for_cublas(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    return a.codes.contiguous(), b.codes.contiguous().mT


@functools.cache
def warn_of_emulation(why: str) -> None:
    warnings.warn(
        f"fxcast: {why}. The operands are quantized and then multiplied in fp32, so this run "
        "shows the accuracy of 8 bits, and not their speed.",
        stacklevel=2,
    )


def _emulate(
    left: Tensor, right: Tensor, of_left: Tensor, of_right: Tensor, ends: Tensor | None, why: str
) -> Tensor:
    warn_of_emulation(why)  # here, since a cached graph meets no pass
    result = _empty(left, right.mT, torch.float32).zero_()
    if not (left.numel() and right.numel()):
        return result
    left, right = dequantize(left, of_left), dequantize(right, of_right).mT
    if ends is None:
        return torch.matmul(left, right, out=result)
    stops = ends.tolist()
    for start, stop, matrix in zip([0, *stops], stops, right, strict=False):
        torch.mm(left[start:stop], matrix, out=result[start:stop])
    return result


def _mx(
    left: Tensor, right: Tensor, of_left: Tensor, of_right: Tensor, dtype: torch.dtype
) -> Tensor:
    a, b = of_left.view(torch.float8_e8m0fnu), of_right.view(torch.float8_e8m0fnu)
    blocks, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(left, right, a, blocks, b, blocks, swizzle, swizzle, output_dtype=dtype)


def _empty(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[-1]), dtype=dtype)


_OPERANDS = "Tensor left, Tensor right, Tensor left_scales, Tensor right_scales"

_EMULATED = define(
    f"emulated_product({_OPERANDS}, Tensor? ends, str why) -> Tensor",
    _emulate,
    lambda left, right, *_: _empty(left, right.mT, torch.float32),
)

# `_scaled_mm` tells block scales by their strides, which Inductor's own call does not keep. And
# Inductor has no e8m0, so MX scales stay bytes up to the call.
_BLOCKWISE, _MX = (
    define(
        f"{name}({_OPERANDS}, ScalarType dtype) -> Tensor",
        run,
        lambda left, right, *rest: _empty(left, right, rest[-1]),
        torch.Tag.needs_exact_strides,
    )
    for name, run in {
        "blockwise_product": lambda *args: compat.scaled_mm(*args[:-1], out_dtype=args[-1]),
        "mx_product": _mx,
    }.items()
)

PACK = define(
    "pack(Tensor matrix, bool transposed, Tensor? factors, bool is_right, bool by_row,"
    " bool hadamard) -> (Tensor, Tensor)",
    lambda matrix, transposed, *how: packed.pack(matrix.t() if transposed else matrix, *how),
    lambda matrix, transposed, *_: packed.empty_operand(matrix.t() if transposed else matrix),
)

SURVEY = define(
    "survey(Tensor weight, bool transposed) -> (Tensor, Tensor)",
    lambda weight, transposed: packed.survey(weight.t() if transposed else weight),
    lambda weight, transposed: packed.empty_survey(weight.t() if transposed else weight),
)

PACKED_PRODUCT = define(
    f"packed_product({_OPERANDS}, Tensor? bias, ScalarType dtype) -> Tensor",
    packed.multiply,
    lambda left, _, rows, columns, bias, dtype: left.new_empty(
        (rows.shape[0], columns.shape[0]), dtype=dtype
    ),
    torch.Tag.needs_contiguous_strides,
)

PRODUCT_THEN = define(
    f"product_then({_OPERANDS}, Tensor? bias, ScalarType dtype, str kernel, Tensor?[] inputs)"
    " -> Tensor",
    packed.multiply,
    lambda left, _, rows, columns, *rest: left.new_empty(
        (rows.shape[0], columns.shape[0]), dtype=parse(rest[-2]).outputs[0].dtype
    ),
    torch.Tag.needs_contiguous_strides,
)

PACK_ROWS = define(
    "pack_rows(str? kernel, Tensor[] inputs, Tensor? factors, bool is_right, bool hadamard,"
    " bool surveys, bool keeps) -> (Tensor, Tensor, Tensor, Tensor)",
    packed.pack_rows,
    packed.empty_rows,
    torch.Tag.needs_contiguous_strides,
)
