"""int8 matrix products on the CPU, with AMX or VNNI.

`torch._int_mm` lays out its operands anew in each call, and writes int32 sums that another kernel
must scale. Here quantizing writes the instructions' layout, and the product scales its own sums.
"""

import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from fxcast.codegen.cpu import elementwise as cpu_elementwise
from fxcast.codegen.cpu import isa
from fxcast.codegen.cpu.toolchain import load_library
from fxcast.codegen.emit import KernelUnavailableError
from fxcast.codegen.ir import require_format
from fxcast.codegen.layout import require_allocated

# As `kPanel` and `kStep` in packing.h.
PANEL, STEP = 32, 64

LONGEST_INT32_SUM = 1 << 17
"""This many products of int8 codes cannot overflow."""

_SOURCE = """\
#include "{header}"

using namespace fxcast;

extern "C" void kernel(const {job}* job) {{ {function}<{arguments}>(*job); }}
"""

_HEADERS_AND_JOBS = {
    "pack": ("packing.h", "Packing"),
    "multiply_packed": ("packed_product.h", "PackedProduct"),
    "multiply_pairs": ("kept.h", "KeptProduct"),
    "multiply_floats": ("kept.h", "KeptProduct"),
    "multiply_digits": ("kept.h", "KeptProduct"),
    "multiply_quantized": ("kept.h", "KeptProduct"),
}


def integer_engine() -> str:
    """The fastest one of engines.h that this CPU runs."""
    if isa.has("amx_int8"):
        return "Tiles<int32_t>"
    return "Vectors<QuadDots>" if isa.has("avx512_vnni") else "Vectors<PlainIntegers>"


@functools.cache
def unsupported() -> str | None:
    """Why the kernels cannot be built, as with an assembler from before AMX."""
    try:
        kernel_for("multiply_packed", (integer_engine(), torch.bfloat16), isa.instruction_set())
    except KernelUnavailableError as error:
        return str(error)
    return None


def empty_operand(matrix: Tensor) -> tuple[Tensor, Tensor]:
    rows, depth = matrix.shape
    shape = (rows + PANEL - 1) // PANEL, (depth + STEP - 1) // STEP, PANEL * STEP
    scales = matrix.new_empty(rows, dtype=torch.float32)
    return matrix.new_empty(shape, dtype=torch.int8), scales


def pack(matrix: Tensor, is_right: bool, by_row: bool, is_mixed: bool) -> tuple[Tensor, Tensor]:
    """The codes of a matrix whose rows run along the sum, and a scale for each row.

    Without `by_row` all rows share the largest scale.
    """
    require_allocated(matrix, "the matrix")
    rows, depth = matrix.shape
    by_column = not matrix.is_contiguous() and matrix.stride() == (1, rows)
    matrix = matrix if by_column else matrix.contiguous()
    codes, scales = empty_operand(matrix)
    if not matrix.numel():
        return codes, scales.zero_()
    kind, job = (matrix.dtype, is_mixed, by_column), (rows, depth, is_right)
    if not by_row:
        _run("pack", kind, *job, True, matrix, scales, None)
        scales.fill_(scales.max())
    _run("pack", kind, *job, by_row, matrix, scales, codes)
    return codes, scales


def multiply(
    left: Tensor,
    right: Tensor,
    left_scales: Tensor,
    right_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The product of two results of `pack`, plus an fp32 `bias`. Sums must fit int32."""
    rows, steps, columns = len(left_scales), left.shape[1], len(right_scales)
    result = left.new_empty(rows, columns, dtype=dtype)
    operands = left, right, left_scales, right_scales, bias
    if result.numel():
        _run("multiply_packed", (integer_engine(), dtype), rows, steps, columns, *operands, result)
    return result


Arguments = tuple[str | bool | torch.dtype, ...]
"""Those of a C++ template."""


def _run(function: str, arguments: Arguments, *fields: int | Tensor | None) -> None:
    """Call a function of the headers with a job of these fields, after the count of threads."""
    numbers = [one.data_ptr() if isinstance(one, Tensor) else one or 0 for one in fields]
    job = struct.pack(f"{1 + len(numbers)}q", cpu_elementwise.max_threads(), *numbers)
    kernel_for(function, arguments, isa.instruction_set())(job)


@functools.cache
def kernel_for(
    function: str, arguments: Arguments, instruction_set: str
) -> Callable[[bytes], None]:
    header, job = _HEADERS_AND_JOBS[function]
    spelled = ", ".join(map(_spelled, arguments))
    text = _SOURCE.format(header=header, job=job, function=function, arguments=spelled)
    flags = cpu_elementwise.FLAGS[instruction_set]
    if function == "multiply_floats" and instruction_set != "portable":
        flags = *flags, "-mfma", "-ffp-contract=fast"
    kernel = load_library(text, flags).kernel
    kernel.restype = None
    return kernel


def _spelled(argument: str | bool | torch.dtype) -> str:
    if isinstance(argument, torch.dtype):
        return require_format(argument).name
    return str(argument).lower() if isinstance(argument, bool) else argument
