"""int8 matrix products on the CPU, with AMX, VNNI or AVX2.

`torch._int_mm` lays out its operands anew in each call, and writes int32 sums that another kernel
must scale. Here quantizing writes the instructions' layout, and the product scales its own sums.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen import cpp_target
from fxcast.codegen.cpu import isa
from fxcast.codegen.cpu.rows import RowKernel
from fxcast.codegen.cpu.templates import Launch, instance
from fxcast.codegen.emit import KernelUnavailableError
from fxcast.codegen.ir import parse
from fxcast.codegen.layout import require_allocated

# As `kPanel` and `kStep` in packing.h.
PANEL, STEP = 32, 64
_BAND = 128  # as `kBandRows` in balance.h

LONGEST_INT32_SUM = 1 << 17
"""This many products of int8 codes cannot overflow."""


def integer_engine() -> str:
    """The fastest one of engines.h that this CPU runs."""
    if isa.has("amx_int8"):
        return "Tiles<int32_t>"
    if isa.has("avx512_vnni"):
        return "Vectors<QuadDots>"
    return "Vectors<PlainIntegers>" if isa.instruction_set() == "portable" else "Vectors<BytePairs>"


@functools.cache
def unsupported() -> str | None:
    """Why the kernels cannot be built, as with an assembler from before AMX."""
    try:
        instance("multiply_packed", integer_engine(), torch.bfloat16)
    except KernelUnavailableError as error:
        return str(error)
    return None


def empty_operand(matrix: Tensor) -> tuple[Tensor, Tensor]:
    rows, depth = matrix.shape
    shape = (rows + PANEL - 1) // PANEL, (depth + STEP - 1) // STEP, PANEL * STEP
    scales = matrix.new_empty(rows, dtype=torch.float32)
    return matrix.new_empty(shape, dtype=torch.int8), scales


def pack(
    matrix: Tensor, factors: Tensor | None, is_right: bool, by_row: bool, hadamard: bool
) -> tuple[Tensor, Tensor]:
    """The codes of a matrix whose rows run along the sum, and a scale for each row.

    Each column is multiplied by its fp32 factor. Without `by_row` all rows share the largest scale.
    """
    matrix, by_column = _dense(matrix)
    codes, scales = empty_operand(matrix)
    if not matrix.numel():
        return codes, scales.zero_()
    factors = None if factors is None else factors.contiguous()
    kernel, job = instance("pack", matrix.dtype, hadamard, by_column), (*matrix.shape, is_right)
    if not by_row:
        _run(kernel, *job, True, matrix, factors, scales, None, None, None)
        scales.fill_(scales.max())
    _run(kernel, *job, by_row, matrix, factors, scales, codes, None, None)
    return codes, scales


def empty_rows(kernel: str | None, inputs: list[Tensor], *how: Any) -> tuple[Tensor, ...]:
    *_, surveys, keeps = how
    like, dtype = inputs[0], parse(kernel).outputs[0].dtype if kernel else inputs[0].dtype
    magnitudes = like.new_empty(like.shape[0] if surveys else 0, dtype=torch.float32)
    return *empty_operand(like), magnitudes, like.new_empty(like.shape if keeps else 0, dtype=dtype)


def pack_rows(kernel: str | None, inputs: list[Tensor], *how: Any) -> tuple[Tensor, ...]:
    """As `pack` with row scales, of the result of `kernel`, or else of the one input.

    It also gives the rows' magnitudes and that result, each empty unless it is asked for.
    """
    factors, is_right, hadamard, surveys, keeps = how
    codes, scales, magnitudes, matrix = results = empty_rows(kernel, inputs, *how)
    require_allocated(inputs[0], "the matrix")
    prologue = RowKernel(parse(kernel), inputs) if kernel else None
    source = matrix if keeps else None if kernel else inputs[0].contiguous()
    factors = None if factors is None else factors.contiguous()
    tensors = source, factors, scales, codes, prologue, magnitudes if surveys else None
    _run(instance("pack", matrix.dtype, hadamard, False), *inputs[0].shape, is_right, 1, *tensors)
    return results


def empty_survey(weight: Tensor) -> tuple[Tensor, Tensor]:
    rows, depth = weight.shape
    magnitudes = weight.new_empty(rows, dtype=torch.float32)
    return magnitudes, magnitudes.new_empty(((rows + _BAND - 1) // _BAND, depth))


def survey(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The `magnitudes` of balance.py, and the `energies` of each band of rows."""
    weight, by_column = _dense(weight)
    results = empty_survey(weight)
    _run(instance("survey", weight.dtype, by_column), *weight.shape, weight, *results)
    return results


def _dense(matrix: Tensor) -> tuple[Tensor, bool]:
    """`matrix` or a copy, and whether it lies column by column."""
    require_allocated(matrix, "the matrix")
    by_column = not matrix.is_contiguous() and matrix.stride() == (1, len(matrix))
    return matrix if by_column else matrix.contiguous(), by_column


def multiply(
    left: Tensor,
    right: Tensor,
    left_scales: Tensor,
    right_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    kernel: str | None = None,
    inputs: Sequence[Tensor | None] = (),
) -> Tensor:
    """The product of two results of `pack`, plus an fp32 `bias`. Sums must fit int32.

    With a `kernel`, it gives that kernel's result. The product is its input that is None.
    """
    rows, steps, columns = len(left_scales), left.shape[1], len(right_scales)
    epilogue = RowKernel(parse(kernel), inputs) if kernel else None
    result = left.new_empty(rows, columns, dtype=epilogue.dtype if epilogue else dtype)
    operands = left, right, left_scales, right_scales, bias, result, epilogue
    if result.numel():
        _run(instance("multiply_packed", integer_engine(), dtype), rows, steps, columns, *operands)
    return result


def _run(kernel: Launch, *fields: int | Tensor | RowKernel | None) -> None:
    """Call `kernel` with a job of these fields, after the count of threads."""
    numbers = [one or 0 if isinstance(one, int | None) else one.data_ptr() for one in fields]
    kernel(struct.pack(f"{1 + len(numbers)}q", cpp_target.max_threads(), *numbers))
