"""What the debugger costs, and whether it cries wolf: python -m bench.debugger [SECTION ...]"""

import argparse
import contextlib

import torch
import transformers

import fxcast
from bench.architectures import ARCHITECTURES, Size
from bench.cold import cold_start
from bench.timing import measure
from bench.workloads import gpt2_training
from bench.zoo import workload_of
from fxcast.debug.run.observation import Observation
from fxcast.debug.run.training import Training


def _compiling() -> None:
    plain, explained = (
        cold_start("prefill", who, "cpu")["compile seconds"] for who in ("fxcast", "explained")
    )
    print(f"compile: {plain:.1f} s; explained: {explained:.1f} s ({explained / plain:.2f}x)")


def _watching() -> None:
    workload = gpt2_training("cpu")
    optimizer = torch.optim.AdamW(workload.model.parameters(), lr=1e-6)
    observation = Observation(Training(), watch_values=True)

    def step(mixed: bool, updates: bool, watched: bool) -> None:
        with observation.running() if watched else contextlib.nullcontext():
            with torch.autocast("cpu", dtype=torch.bfloat16, enabled=mixed):
                workload.step(workload.model)
            if updates:
                optimizer.step()

    for name, how in {
        "fp32, forward and backward": (False, False),
        "fp32, with AdamW": (False, True),
        "bf16 autocast, with AdamW": (True, True),
    }.items():
        steps = {who: lambda how=how, who=who: step(*how, who) for who in (False, True)}
        eager, watched = measure(steps, rounds=5, budget=5).values()
        print(f"{name}: {eager}; watched: {watched} ({watched.median / eager.median:.2f}x)")


def _healthy() -> None:
    """A training step of each architecture of the zoo, in which nothing is wrong."""
    transformers.logging.set_verbosity_error()
    for name, build in ARCHITECTURES.items():
        torch.manual_seed(0)
        workload = workload_of(build(Size(small=True)), "training")
        for mixed in (False, True):
            with fxcast.watch() as report, torch.autocast("cpu", torch.bfloat16, enabled=mixed):
                workload.step(workload.model)
            seen = report.to_dict()
            largest = max((one["largest"] for one in seen["results"]), default=0)
            found = [f"{one['kind']} at {one['source']}" for one in seen["faults"]]
            verdict = "; ".join(found + seen["unwatched"]) or "no fault"
            print(f"{name}, {'bf16' if mixed else 'fp32'}: {verdict}; largest {largest:.3g}")


_SECTIONS = {"compiling": _compiling, "watching": _watching, "healthy": _healthy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=[[], *_SECTIONS], metavar="SECTION")
    for name in parser.parse_args().sections or _SECTIONS:
        _SECTIONS[name]()


if __name__ == "__main__":
    main()
