"""What a run covers, and the machine that it runs on."""

import ctypes
import importlib.metadata
import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.timing import Timing, measure
from fxcast.codegen.cpu.isa import instruction_set


@dataclass(frozen=True)
class Settings:
    device: str
    sizes: tuple[int, ...]
    quick: bool

    def measure(self, contenders: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
        return measure(contenders, rounds=7 if self.quick else 15, budget=1)

    def copier(self, bytes_moved: int) -> Callable[[], torch.Tensor]:
        """A copy that reads and writes `bytes_moved` in all. It allocates, as the others do."""
        return torch.ones(bytes_moved // 8, dtype=torch.int32, device=self.device).clone


def describe_machine(device: str) -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": model[1] if model else platform.processor(),
        "instruction set": instruction_set(),
        "threads": str(torch.get_num_threads()),
        "device": "cpu" if device == "cpu" else torch.cuda.get_device_name(device),
        "python": platform.python_version(),
    }
    for package in ("fxcast", "torch", "triton", "torchao"):
        try:
            machine[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            machine[package] = "not installed"
    return machine


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. It otherwise returns some to the system, by its own
    heuristics, and page faults then decide which contender wins."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
