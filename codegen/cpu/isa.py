"""Which vector instructions the CPU kernels may use."""

import functools

import torch

from fxcast.codegen import compat

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
"""From the plainest up: a CPU that runs one also runs those before it."""


@functools.cache
def instruction_set() -> str:
    """The set that torch's own kernels use: the CPU's best, or `ATEN_CPU_CAPABILITY`'s choice."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in INSTRUCTION_SETS else "portable"


def has(extension: str) -> bool:
    """Whether kernels may use an extension of AVX-512, such as "avx512_vnni" or "amx_int8"."""
    return instruction_set() == "avx512" and _is_usable(extension)


@functools.cache
def _is_usable(extension: str) -> bool:
    is_present = torch.cpu.get_capabilities().get(extension, False)
    return is_present and (not extension.startswith("amx") or compat.request_amx())
