"""Does the plan of `fxcast tune` keep its budget on other text? python -m bench.tuning [MODEL ...]

`tune` gets a plain training script. The plan is then compiled, and judged on held-out windows.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers

from bench.prose import GPT2, SMOL, prose_windows

_BATCH = 2


def _load(name: str) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    windows = prose_windows(name)
    is_held_out = torch.arange(len(windows)) % 5 == 0
    return model, windows[~is_held_out], windows[is_held_out]


def _loss(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        return model(ids, labels=ids, use_cache=False).loss


def _train(name: str) -> None:
    model, training, _ = _load(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(0))
    for ids in training[order].split(_BATCH):
        _loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def _held_out_loss(name: str, options: dict[str, object]) -> float:
    model, _, held_out = _load(name)
    torch.compiler.reset()
    # Blocks with the same formats share a graph.
    for block in next(one for one in model.modules() if isinstance(one, torch.nn.ModuleList)):
        block.compile(backend="fxcast", options=options, dynamic=False, fullgraph=True)
    # A CPU without bf16 instructions would spend minutes on the head in eager.
    model.lm_head.forward = torch.compile(model.lm_head.forward, backend="fxcast")
    return statistics.mean(_loss(model, ids).item() for ids in held_out.split(_BATCH)[:-1][::2])


def _judge(name: str, format: str, plan: Path) -> None:
    command = [sys.executable, "-m", "fxcast", "tune", "--json", "--format", format, "-o", plan]
    start = time.perf_counter()
    tuned = json.loads(subprocess.check_output([*command, "-m", __spec__.name, "--train", name]))
    seconds = time.perf_counter() - start
    blocks = [one for one in tuned["modules"] if one["module"] != "lm_head"]
    share = sum(one["work"] for one in blocks if one["format"] == format)
    share /= sum(one["work"] for one in blocks)
    seen = f"{tuned['increase']:+.2%} ± {tuned['margin']:.2%}"
    print(f"{name}: {seconds:.0f} s, {share:.0%} of the blocks in {format}, {seen}", flush=True)
    increase = _held_out_loss(name, {"precision": plan}) / _held_out_loss(name, {}) - 1
    print(f"  compiled, on held-out text: {increase:+.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[GPT2, SMOL], metavar="MODEL")
    parser.add_argument("--format", default="int8")
    parser.add_argument("--train", action="store_true", help="be the script that is tuned")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "fxcast: torch has no")
    torch._dynamo.config.recompile_limit = 64
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            if arguments.train:
                _train(name)
            else:
                _judge(name, arguments.format, Path(folder) / "plan.json")


if __name__ == "__main__":
    main()
