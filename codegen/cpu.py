"""Which vector instructions the CPU kernels may use."""

import functools

import torch

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
"""From the plainest up: a CPU that runs one also runs those before it."""


@functools.cache
def instruction_set() -> str:
    """The set that torch's own kernels use: the CPU's best, or `ATEN_CPU_CAPABILITY`'s choice."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in INSTRUCTION_SETS else "portable"
