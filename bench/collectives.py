"""Times an all-reduce of fp32 gradients on two links: python -m bench.collectives"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fxcast.distributed as fd
from bench.hooks import HOOKS
from bench.link import LINKS, interface_bytes, run_on, serve
from bench.settings import describe_machine
from bench.timing import measure

KIB = [4, 16, 64, 256, 1024, 4096, 25 * 1024]
_STEPS_OF_FEEDBACK = 50


def _contenders(values: torch.Tensor, parameters: int) -> dict[str, Callable[[], torch.Tensor]]:
    """Each refills one bucket and averages it over the ranks."""
    layers = [torch.nn.Linear(*rows.shape, bias=False) for rows in values.tensor_split(parameters)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=2 * max(KIB) / 1024)
    (bucket,) = model.reducer._get_zeros_like_grad_buckets()

    def through(state: object, hook: Callable) -> Callable[[], torch.Tensor]:
        def call() -> torch.Tensor:
            bucket.buffer().copy_(values.flatten())
            return hook(state, bucket).wait()

        return call

    def function() -> torch.Tensor:
        bucket.buffer().copy_(values.flatten())
        fd.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, wire="e4m3", wire_min_bytes=0)
        return bucket.buffer()

    return {**{name: through(*make(model)) for name, make in HOOKS.items()}, "fxcast": function}


def _row(kib: int, parameters: int, with_feedback: bool) -> dict[str, dict[str, float]]:
    side = math.isqrt(kib * 256)
    contenders = _contenders(torch.randn(side, side), parameters)
    exact = contenders["fp32"]().clone()
    row = {}
    for name, call in contenders.items():
        if name == "PowerSGD":
            call(), call()  # its first two steps are uncompressed
        dist.barrier()
        start = interface_bytes()
        dist.barrier()
        error = ((call() - exact).norm() / exact.norm()).item()
        dist.barrier()
        row[name] = {"bytes": interface_bytes() - start, "error": error}
    if row["fxcast"]["error"] > 0.04:
        raise AssertionError(f"fxcast's all-reduce is wrong: {row['fxcast']}")
    if with_feedback:
        total = sum(contenders["fxcast hook"]() for _ in range(_STEPS_OF_FEEDBACK))
        error = (total / _STEPS_OF_FEEDBACK - exact).norm() / exact.norm()
        row["fxcast hook"]["error of the mean"] = error.item()

    # Every rank must make the same calls, so their number may not depend on a clock. A run of
    # 4 MiB also drains the shaper's burst, as steady training would.
    repeats = min(max(4096 // kib, 1), 128)
    runs = {
        name: lambda call=call: [call() for _ in range(repeats)]
        for name, call in contenders.items()
    }
    for name, timing in measure(runs, rounds=21, budget=math.inf, sample_seconds=0).items():
        row[name] |= {"ms": 1e3 * timing.median / repeats, "spread": timing.spread}
    return row


def _on_rank(sizes: list[int], parameters: int) -> dict[int, object]:
    return {kib: _row(kib, parameters, with_feedback=kib == max(sizes)) for kib in sizes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kib", type=int, nargs="+", default=KIB, help="the message sizes")
    parser.add_argument("--parameters", type=int, default=1, help="how many share the bucket")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    results = {}
    for link in arguments.links:
        print(f"\n{link}, {arguments.ranks} ranks: ms, share of fp32's bytes, error", flush=True)
        results[link] = run_on(
            link,
            "bench.collectives",
            arguments.ranks,
            sizes=arguments.kib,
            parameters=arguments.parameters,
        )
        for kib, row in results[link].items():
            for name, one in row.items():
                share = one["bytes"] / row["fp32"]["bytes"]
                mean = one.get("error of the mean")
                print(
                    f"{kib:>6} KiB  {name:12}{one['ms']:9.2f} ±{one['spread'] / 2:<5.0%}"
                    f"{share:7.3f}{one['error']:9.4f}"
                    + (f"  (mean of 50 steps: {mean:.4f})" if mean else "")
                )
    arguments.output.mkdir(parents=True, exist_ok=True)
    record = {"machine": describe_machine("cpu"), "ranks": arguments.ranks, "links": results}
    (arguments.output / "collectives.json").write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    serve(_on_rank, main)
