"""What the debugger costs on distilgpt2: python -m bench.debugger"""

import contextlib

import torch

from bench.cold import cold_start
from bench.timing import measure
from bench.workloads import gpt2_training
from fxcast.debug.compat import OpWatcher
from fxcast.debug.run.training import Training
from fxcast.debug.watch.monitor import Monitor


def main() -> None:
    plain, explained = (
        cold_start("prefill", who, "cpu")["compile seconds"] for who in ("fxcast", "explained")
    )
    print(f"compile: {plain:.1f} s; explained: {explained:.1f} s ({explained / plain:.2f}x)")

    workload, monitor = gpt2_training("cpu"), Monitor(Training(None))

    def step(mixed: bool, watched: bool) -> None:
        watcher = OpWatcher(monitor.watch) if watched else contextlib.nullcontext()
        with watcher, torch.autocast("cpu", dtype=torch.bfloat16, enabled=mixed):
            workload.step(workload.model)

    for name, mixed in (("bf16 autocast", True), ("fp32", False)):
        steps = {
            who: lambda mixed=mixed, who=who: step(mixed, who == "numerics")
            for who in ("eager", "numerics")
        }
        eager, watched = measure(steps, rounds=5, budget=5).values()
        print(f"{name} step: {eager}; numerics: {watched} ({watched.median / eager.median:.2f}x)")


if __name__ == "__main__":
    main()
