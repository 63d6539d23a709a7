"""Compile time from empty caches, and peak memory: python -m bench.cold [WORKLOAD ...]"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import fxcast
from bench.contenders import CONTENDERS, Contender
from bench.workloads import WORKLOADS


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    with fxcast.explaining() as report:
        yield
    str(report)


_CONTENDERS = CONTENDERS | {"explained": Contender("fxcast", setting=_explained)}


def cold_start(workload: str, contender: str, device: str) -> dict[str, float]:
    """Measures in a process of its own, with caches of its own."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "FXCAST_CACHE_DIR": cache}
        command = [sys.executable, "-m", "bench.cold", workload, "--device", device]
        printed = subprocess.check_output([*command, "--here", contender], env=environment)
    return json.loads(printed.splitlines()[-1])


def _measure_here(workload: str, contender: str, device: str) -> dict[str, float]:
    step = _CONTENDERS[contender].stepper(WORKLOADS[workload](device), device)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        step().sum().item()
        seconds.append(time.perf_counter() - start)
    if device == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        # Unlike getrusage's figure, this one does not start from the parent's.
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return {"compile seconds": seconds[0] - seconds[1], "peak MiB": peak / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=[[], *WORKLOADS], metavar="WORKLOAD")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--here", choices=_CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(_measure_here(*arguments.workloads, arguments.here, arguments.device)))
        return
    for name in arguments.workloads or WORKLOADS:
        ours, theirs = (cold_start(name, who, arguments.device) for who in ("fxcast", "Inductor"))
        for figure in ours:
            ratio = ours[figure] / theirs[figure]
            print(f"{name}, {figure}: {ours[figure]:.1f} to {theirs[figure]:.1f} ({ratio:.2f}x)")


if __name__ == "__main__":
    main()
