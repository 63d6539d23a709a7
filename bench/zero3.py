"""Trains the small transformer of bench.convergence under ZeRO 3: python -m bench.zero3"""

import argparse
import os

import torch
import torch.distributed as dist

import fxcast.distributed as fd
from bench import convergence
from bench.link import run_on, serve

_METHODS = {"fp32": None, "gradients": {}, "gradients and weights": {"all_gather": True}}


def _train(settings: dict[str, bool] | None, seed: int, steps: int) -> list[float]:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute's build, and unused
    torch.manual_seed(seed)
    model = convergence.Transformer()
    # Attention reads the weights of its parts without calling them.
    deepspeed.utils.set_z3_leaf_modules(model, [torch.nn.TransformerEncoderLayer])
    optimizer, schedule = convergence.optimizer_for(model, steps)
    config = {
        "train_micro_batch_size_per_gpu": convergence.BATCH_PER_RANK,
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 1_000_000,
            "stage3_param_persistence_threshold": 10_000,
        },
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }
    engine = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config=config
    )[0]
    handle = None if settings is None else fd.compress(engine, wire_min_bytes=0, **settings)
    batches = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    training, held_out = convergence.texts()
    for _ in range(steps):
        engine.backward(engine(convergence.windows(training, convergence.BATCH_PER_RANK, batches)))
        engine.step()
    with torch.no_grad():
        loss = engine(convergence.windows(held_out, 256, torch.Generator().manual_seed(0))).item()
    engine.destroy()
    stats = handle.stats()["per_rank"] if handle else {"bytes_before": 1, "bytes_after": 1}
    return [loss, stats["bytes_after"] / stats["bytes_before"]]


def _on_rank(seeds: int, steps: int) -> dict[str, list[list[float]]]:
    return {
        name: [_train(how, seed, steps) for seed in range(seeds)] for name, how in _METHODS.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    results = run_on("loopback", "bench.zero3", 2, **vars(parser.parse_args()))
    for name, runs in results.items():
        gaps = (
            ours / plain - 1 for (ours, _), (plain, _) in zip(runs, results["fp32"], strict=True)
        )
        by_seed = " ".join(f"{gap:+.2%}" for gap in gaps)
        print(f"{name:24}loss {runs[0][0]:.4f}, by seed {by_seed}; bytes {runs[0][1]:.3f}")


if __name__ == "__main__":
    serve(_on_rank, main)
