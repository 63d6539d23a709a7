"""Builds an instance of one of the products' C++ templates."""

import functools
from collections.abc import Callable

import torch

from fxcast.codegen import cpp_target
from fxcast.codegen.cpu import isa
from fxcast.codegen.cpu.toolchain import load_library
from fxcast.codegen.ir import require_format

Argument = str | bool | torch.dtype
Launch = Callable[[bytes], None]
"""Takes the packed fields of the template's job."""

_SOURCE = """\
#include "{header}"

using namespace fxcast;

extern "C" void kernel(const {job}* job) {{ {function}<{arguments}>(*job); }}
"""

_HEADERS_AND_JOBS = {
    "multiply": ("gemm.h", "Product"),
    "pack": ("packing.h", "Packing"),
    "multiply_nibbles": ("int4.h", "KeptProduct"),
    "multiply_words": ("words.h", "KeptProduct"),
    "survey": ("balance.h", "Survey"),
    "multiply_packed": ("packed_product.h", "PackedProduct"),
}


def source(function: str, *arguments: Argument) -> str:
    header, job = _HEADERS_AND_JOBS.get(function, ("kept.h", "KeptProduct"))
    spelled = ", ".join(map(_spelled, arguments))
    return _SOURCE.format(header=header, job=job, function=function, arguments=spelled)


def instance(function: str, *arguments: Argument) -> Launch:
    return _build(function, arguments, isa.instruction_set())


@functools.cache
def _build(function: str, arguments: tuple[Argument, ...], instruction_set: str) -> Launch:
    flags = cpp_target.FLAGS[instruction_set]
    if function in ("multiply_floats", "multiply_nibbles") and instruction_set != "portable":
        flags = *flags, "-mfma", "-ffp-contract=fast"
    kernel = load_library(source(function, *arguments), flags).kernel
    kernel.restype = None
    return kernel


def _spelled(argument: Argument) -> str:
    if isinstance(argument, torch.dtype):
        return require_format(argument).name
    return str(argument).lower() if isinstance(argument, bool) else argument
