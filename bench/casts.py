"""Times casts beside eager, stock Inductor and a copy of as many bytes: python -m bench.casts"""

import argparse
import ctypes
import itertools
import platform
import warnings

import torch

from bench.timing import measure
from fxcast.casts import cast
from fxcast.codegen.cpu import instruction_set
from fxcast.codegen.emit import CONVERTIBLE
from fxcast.codegen.formats import Format

_SMALL = 1024
_GROUP = 200


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. It otherwise returns some to the system, by its own
    heuristics, and page faults then decide which contender wins."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def time_pair(source: Format, target: Format, size: int, device: torch.device) -> str:
    """One row of the table. Every contender allocates its result."""
    x = torch.randn(size, device=device).to(source.dtype)
    moved = size * (source.bits + target.bits) // 8
    half_of_bytes = torch.ones(moved // 2, dtype=torch.uint8, device=device)

    torch.compiler.reset()
    inductor = torch.compile(lambda tensor: tensor.to(target.dtype), dynamic=False)
    expected = x.to(target.dtype).view(torch.uint8)
    if not torch.equal(cast(x, target.dtype).view(torch.uint8), expected):
        raise AssertionError(f"{source.name} -> {target.name} differs from eager")

    timings = measure(
        {
            "fxcast": lambda: cast(x, target.dtype),
            "eager": lambda: x.to(target.dtype),
            "inductor": lambda: inductor(x),
            "copy": half_of_bytes.clone,
        },
        sample_seconds=0.03,
    )
    speed = {name: moved / timing.median / 1e9 for name, timing in timings.items()}
    return (
        f"{source.name} -> {target.name}"
        + "".join(f"{value:10.1f}" for value in speed.values())
        + f"{speed['fxcast'] / max(speed['eager'], speed['inductor']):11.2f}x"
        + f"{speed['fxcast'] / speed['copy']:9.0%}{timings['fxcast'].spread:8.0%}"
    )


def time_small(device: torch.device) -> None:
    """Casts so small that the call is all there is to time."""
    x = torch.randn(_SMALL, device=device)
    group = [x.clone() for _ in range(_GROUP)]
    cases = {
        f"one tensor of {_SMALL}": {
            "fxcast": lambda: cast(x, torch.bfloat16),
            "eager": lambda: x.to(torch.bfloat16),
        },
        f"{_GROUP} tensors of {_SMALL}": {
            "fxcast": lambda: cast(group, torch.bfloat16),
            "eager": lambda: [tensor.to(torch.bfloat16) for tensor in group],
        },
    }
    for title, contenders in cases.items():
        timings = measure(contenders)
        print(f"fp32 -> bf16, {title}: fxcast {timings['fxcast']}, eager {timings['eager']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log2-size", type=int, default=22, help="2^N elements (default: 22)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    keep_freed_memory()
    warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")  # Inductor's, on two rows.

    machine = (
        torch.cuda.get_device_name(arguments.device)
        if arguments.device.type == "cuda"
        else f"{instruction_set()}, threads: {arguments.threads}"
    )
    print(f"torch {torch.__version__}, {machine}")
    print(f"GB/s read plus written, 2^{arguments.log2_size} elements\n")
    print(f"{'':12}    fxcast     eager  Inductor      copy  vs. better  of copy  spread")
    for source, target in itertools.permutations(CONVERTIBLE, 2):
        print(time_pair(source, target, 1 << arguments.log2_size, arguments.device), flush=True)
    print()
    time_small(arguments.device)


if __name__ == "__main__":
    main()
