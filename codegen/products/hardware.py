"""The kinds of device: what each one can multiply, and what quantizing costs there."""

import enum
from dataclasses import dataclass, replace

import torch
from torch.torch_version import TorchVersion

from fxcast.codegen.cpu import isa
from fxcast.codegen.emit import KernelUnavailableError
from fxcast.codegen.formats import E4M3
from fxcast.codegen.gpu.elementwise import hardware_of


class Has(enum.Flag):
    CPU = enum.auto()
    GPU = enum.auto()
    VECTORS = enum.auto()
    """AVX2, or more."""
    INT8 = enum.auto()
    """Instructions for int8 products."""
    VNNI = enum.auto()
    """Those that sum four products at once: VNNI's or AMX's."""
    BF16_DOTS = enum.auto()
    BF16_TILES = enum.auto()
    """AMX's."""
    FP8 = enum.auto()
    FP8_STACKS = enum.auto()
    CUBLAS_SCALES = enum.auto()
    """Else there are no block scales, and before torch 2.14 row scales give only bf16."""
    MX = enum.auto()
    SAFE_FP8_CAST = enum.auto()
    """Triton's own cast to fp8 can be trusted."""
    TRITON_INT8 = enum.auto()
    """Triton reaches cuBLAS's instructions for int8, so our own product can scale its sums."""
    SLOW_INT8 = enum.auto()
    """torch's int8 product is slower than a 16-bit one, at any size."""


@dataclass(frozen=True)
class Hardware:
    name: str
    has: Has
    # The defaults are estimates for a GPU, from its peak rates. An element moves about 3.5 bytes,
    # and 8 bits save a byte's time on 153 multiplications (A100), 295 (H100) or 403 (L4).
    element_cost: int = 1024
    """Quantizing an element takes the time that 8 bits save on this many multiplications."""
    call_cost: int = 1 << 33
    """The same, for the calls that a product adds."""
    fewest_rows: int = 128
    """From here on, an 8-bit product by a kept weight is faster than decoding the weight."""

    @property
    def is_gpu(self) -> bool:
        return Has.GPU in self.has


PLAIN_CPU = Hardware("a CPU without AVX2", Has.CPU, 0, 0, 4)
AVX2_CPU = Hardware("a CPU without VNNI", Has.CPU | Has.VECTORS | Has.INT8, 96, 1 << 22, 4)
VNNI_CPU = Hardware("a CPU with VNNI", AVX2_CPU.has | Has.VNNI, 96, 1 << 22, 4)
AMX_CPU = Hardware("a CPU with AMX", VNNI_CPU.has, 256, 1 << 26, 4)

OTHER_GPU = Hardware("this GPU", Has.GPU)
AMPERE = Hardware("an Ampere GPU", Has.GPU | Has.INT8 | Has.TRITON_INT8, element_cost=640)
ADA = Hardware("an Ada GPU", Has.GPU | Has.INT8 | Has.FP8, element_cost=1408)
_OLDER_CUBLAS = Hardware("a Hopper GPU with CUDA before 12.9", ADA.has | Has.FP8_STACKS)
H100 = Hardware("a Hopper GPU", _OLDER_CUBLAS.has | Has.CUBLAS_SCALES)
BLACKWELL = Hardware("a Blackwell GPU", ADA.has | Has.MX)

# By the least compute capability.
_NVIDIA = {
    (11, 0): BLACKWELL,
    # pytorch/pytorch#187094
    (10, 3): Hardware("a Blackwell Ultra GPU", BLACKWELL.has | Has.SLOW_INT8),
    (10, 0): BLACKWELL,
    (9, 0): H100,
    (8, 9): ADA,
    (8, 0): AMPERE,
    (0, 0): OTHER_GPU,
}


def this_cpu() -> Hardware:
    if isa.instruction_set() == "portable":
        return PLAIN_CPU
    cpu = AMX_CPU if isa.has("amx_int8") else VNNI_CPU if isa.has("avx512_vnni") else AVX2_CPU
    if isa.has("amx_bf16"):
        return replace(cpu, has=cpu.has | Has.BF16_DOTS | Has.BF16_TILES)
    return replace(cpu, has=cpu.has | Has.BF16_DOTS) if isa.has("avx512_bf16") else cpu


def this_gpu() -> Hardware:
    """Asking starts CUDA, which a program that runs on the CPU must be spared."""
    if torch.version.hip or not torch.cuda.is_initialized():
        return OTHER_GPU
    capability = torch.cuda.get_device_capability()
    gpu = next(gpu for least, gpu in _NVIDIA.items() if capability >= least)
    if gpu is H100 and TorchVersion(torch.version.cuda) < "12.9":
        gpu = _OLDER_CUBLAS
    try:
        is_safe = E4M3 in hardware_of(torch.device("cuda"))
    except KernelUnavailableError:
        return gpu
    return replace(gpu, has=gpu.has | Has.SAFE_FP8_CAST) if is_safe else gpu
