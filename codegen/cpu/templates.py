"""Builds an instance of one of the products' C++ templates."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from fxcast.codegen import cpp_target
from fxcast.codegen.cpu import isa
from fxcast.codegen.cpu.toolchain import load_library
from fxcast.codegen.ir import require_format

Argument = str | bool | torch.dtype
Template = tuple[Any, ...]
"""A function's name, and then its arguments."""
Launch = Callable[[bytes], None]
"""Takes the packed fields of the template's job."""

_SOURCE = """\
#include "{header}"

using namespace fxcast;

extern "C" void kernel(const {job}* job) {{ {function}<{arguments}>(*job); }}
"""

_HEADERS_AND_JOBS = {
    "attend": ("attention.h", "Attention"),
    "attend_backward": ("attention_backward.h", "AttentionBackward"),
    "decode_bytes": ("decoded.h", "Decoded"),
    "decode_nibbles": ("decoded.h", "Decoded"),
    "differentiate_logits": ("logits.h", "Logits"),
    "gather_logits": ("logits.h", "Logits"),
    "multiply": ("gemm.h", "Product"),
    "pack": ("packing.h", "Packing"),
    "multiply_nibbles": ("int4.h", "KeptProduct"),
    "multiply_decoded": ("int4.h", "KeptProduct"),
    "multiply_words": ("words.h", "KeptProduct"),
    "survey": ("balance.h", "Survey"),
    "multiply_packed": ("packed_product.h", "PackedProduct"),
}
_CONTRACTED = ("attend", "attend_backward", "multiply_floats", "multiply_nibbles")


def source(function: str, *arguments: Argument) -> str:
    header, job = _HEADERS_AND_JOBS.get(function, ("kept.h", "KeptProduct"))
    spelled = ", ".join(map(_spelled, arguments))
    return _SOURCE.format(header=header, job=job, function=function, arguments=spelled)


def instance(function: str, *arguments: Argument) -> Launch:
    return _build(function, arguments, isa.instruction_set())


def name_of(template: Template) -> str:
    return " ".join(map(_spelled, template))


def address_of(name: str) -> int | None:
    """For generated C++, which calls the instance with a pointer to its job."""
    kernel: Any = instance(*name.split())
    return ctypes.cast(kernel, ctypes.c_void_p).value


@functools.cache
def _build(function: str, arguments: tuple[Argument, ...], instruction_set: str) -> Launch:
    flags = cpp_target.FLAGS[instruction_set]
    if function in _CONTRACTED and instruction_set != "portable":
        flags = *flags, "-mfma", "-ffp-contract=fast"
    kernel = load_library(source(function, *arguments), flags).kernel
    kernel.restype = None
    return kernel


def _spelled(argument: Argument) -> str:
    if isinstance(argument, torch.dtype):
        return require_format(argument).name
    return str(argument).lower() if isinstance(argument, bool) else argument
