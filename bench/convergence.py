"""Trains a small transformer with and without compression: python -m bench.convergence

The text is the source of Python's standard library, read as bytes. Every tenth file is held out.
"""

import argparse
import json
import math
import statistics
import sysconfig
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fxcast.distributed as fd
from bench.hooks import HOOKS
from bench.link import run_on, serve
from bench.settings import describe_machine

WIDTH, CONTEXT, BATCH_PER_RANK = 128, 64, 8
RUNS = [
    *(("DDP", name) for name in HOOKS),
    *(("FSDP2", name) for name in ("fp32", "fxcast", "fxcast with all-gather")),
]


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, batch: Tensor) -> Tensor:
        x = self.tokens(batch[:, :-1]) + self.places(torch.arange(CONTEXT))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), batch[:, 1:].flatten())


def texts() -> tuple[Tensor, Tensor]:
    files = [path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    training = b"".join(text for number, text in enumerate(files) if number % 10)
    return tuple(
        torch.frombuffer(bytearray(text), dtype=torch.uint8)
        for text in (training, b"".join(files[::10]))
    )


def windows(text: Tensor, count: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].long()


def _parallel(strategy: str, method: str) -> nn.Module:
    model = Transformer()
    if strategy == "DDP":
        model = DistributedDataParallel(model, bucket_cap_mb=25)
        model.register_comm_hook(*HOOKS[method](model))
        return model
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    if method != "fp32":
        fd.compress(model, all_gather="all-gather" in method, wire_min_bytes=0)
    return model


def optimizer_for(
    model: nn.Module, steps: int
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, (1 + math.cos(math.pi * step / steps)) / 2)
    )


def train(model: nn.Module, batches: torch.Generator, batch: int, steps: int) -> dict[str, object]:
    training, held_out = texts()
    optimizer, schedule = optimizer_for(model, steps)
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(windows(training, batch, batches))
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        final = model(windows(held_out, 256, torch.Generator().manual_seed(0))).item()
    return {"losses": losses, "held out": final, "step ms": 1e3 * statistics.median(seconds)}


def _train(strategy: str, method: str, seed: int, steps: int) -> dict[str, object]:
    torch.manual_seed(seed)
    batches = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    result = train(_parallel(strategy, method), batches, BATCH_PER_RANK, steps)
    if dist.get_rank() == 0:
        print(f"  {strategy}, {method}, seed {seed}: {result['held out']:.4f}", flush=True)
    return result


def _on_rank(seeds: int, steps: int) -> dict[str, list[dict[str, object]]]:
    return {", ".join(run): [_train(*run, seed, steps) for seed in range(seeds)] for run in RUNS}


def _plot(results: dict[str, list[dict]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, strategy in zip(figure.subplots(1, 2, sharey=True), ("DDP", "FSDP2"), strict=True):
        for name, runs in results.items():
            if name.startswith(strategy):
                curve = (
                    torch.tensor([run["losses"] for run in runs]).mean(0).unfold(0, 10, 1).mean(1)
                )
                style = "--" if "fxcast" in name else "-"
                axes.plot(curve.tolist(), style, linewidth=1, label=name.partition(", ")[2])
        axes.set(title=strategy, xlabel="step", ylabel="training loss, mean of seeds and 10 steps")
        axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    results = run_on(
        "loopback", "bench.convergence", 2, seeds=arguments.seeds, steps=arguments.steps
    )
    print("A short run on the slow link, for the step time:", flush=True)
    slow = run_on("2 Gbit/s", "bench.convergence", 2, seeds=1, steps=40)

    print(f"\n{'':32}held-out loss  against fp32, by seed    step ms: loopback, 2 Gbit/s")
    for name, runs in results.items():
        plain = results[f"{name.partition(',')[0]}, fp32"]
        gaps = [
            run["held out"] / base["held out"] - 1 for run, base in zip(runs, plain, strict=True)
        ]
        loss, step = (statistics.mean(run[key] for run in runs) for key in ("held out", "step ms"))
        by_seed = " ".join(f"{gap:+.2%}" for gap in gaps)
        print(f"{name:32}{loss:13.4f}  {by_seed:25}{step:17.1f}{slow[name][0]['step ms']:10.1f}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    record = {"machine": describe_machine("cpu"), "loopback": results, "2 Gbit/s": slow}
    (arguments.output / "convergence.json").write_text(json.dumps(record))
    _plot(results, arguments.output / "convergence.png")


if __name__ == "__main__":
    serve(_on_rank, main)
