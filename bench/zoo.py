"""Real architectures beside eager autocast and stock Inductor: python -m bench.zoo [MODEL ...]"""

import argparse
import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import fxcast
from bench.architectures import ARCHITECTURES, Architecture, Size
from bench.contenders import CONTENDERS
from bench.models import MOST_ERROR
from bench.timing import measure
from bench.workloads import Workload, training

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TASKS = ("inference", "training")
_NOISE = 1.05
_LOSS_SCALE = 256
_COLUMNS = (
    "| model | task | dtype | error: eager | fxcast | Inductor | casts: before | after | ours "
    "| breaks: fxcast | Inductor | compile: fxcast | Inductor | step: fxcast | Inductor | |"
)


@dataclass
class Result:
    """The dictionaries are by contender."""

    errors: dict[str, float] = field(default_factory=dict)
    """Relative L2 error against eager in fp32: of the logits, or in training of the gradients."""
    breaks: dict[str, set[str]] = field(default_factory=dict)
    compile_seconds: dict[str, float] = field(default_factory=dict)
    step_seconds: dict[str, float] = field(default_factory=dict)
    casts: dict[str, int] = field(default_factory=dict)

    def misses(self) -> list[str]:
        checks = {
            "less accurate": self.errors["fxcast"] <= MOST_ERROR * self.errors["eager"],
            "more breaks": self.breaks["fxcast"] <= self.breaks["Inductor"],
            "slower": self.step_seconds["fxcast"] <= _NOISE * self.step_seconds["Inductor"],
        }
        return [name for name, holds in checks.items() if not holds]

    def cells(self) -> list[str]:
        return [
            *(f"{error:.1e}" for error in self.errors.values()),
            *map(str, (self.casts["traced"], self.casts["traced"] - self.casts["removed"])),
            str(self.casts["in fxcast kernels"]),
            *(str(len(breaks)) for breaks in self.breaks.values()),
            *(f"{seconds:.0f} s" for seconds in self.compile_seconds.values()),
            *(f"{1000 * seconds:.1f} ms" for seconds in self.step_seconds.values()),
            ", ".join(self.misses()) or "ok",
        ]


def workload_of(architecture: Architecture, task: str) -> Workload:
    model = architecture.model.eval()
    if task == "inference":
        return Workload(model, architecture.infer or architecture.logits)
    # Batch statistics as in training, but no dropout: each contender would draw its own mask.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train()

    def loss_of(call: Callable[..., object]) -> Tensor:
        logits = architecture.logits(call).flatten(0, -2)
        labels = torch.arange(len(logits)) % logits.shape[1]
        return _LOSS_SCALE * nn.functional.cross_entropy(logits, labels)

    return training(model, loss_of)


def compare(
    architecture: Architecture,
    task: str,
    dtype: torch.dtype,
    compilers: Sequence[str] = ("fxcast", "Inductor"),
    timed: bool = True,
) -> Result:
    torch.compiler.reset()
    workload, result = workload_of(architecture, task), Result()
    steps = {
        name: CONTENDERS[name].stepper(workload, "cpu", dtype) for name in ("eager", *compilers)
    }
    compiled = {name: steps[name] for name in compilers}
    with torch._dynamo.config.patch(recompile_limit=64), fxcast.explaining() as report:
        for name, step in compiled.items():
            counters.clear()
            start = time.perf_counter()
            with fresh_cache() if timed else contextlib.nullcontext():
                step()
            result.compile_seconds[name] = time.perf_counter() - start
            result.breaks[name] = set(counters["graph_break"])
        result.errors = _errors(architecture, workload, steps)
        for name, timing in measure(compiled if timed else {}, budget=0.5, warm_up=False).items():
            result.step_seconds[name] = timing.median
            result.compile_seconds[name] -= timing.median
    result.casts = report.cast_counts()
    return result


def _errors(
    architecture: Architecture, workload: Workload, steps: dict[str, Callable[[], Tensor]]
) -> dict[str, float]:
    """Over several inputs: on one, two equally good roundings can differ by half in their error."""

    def outcome(step: Callable[[], Tensor]) -> Tensor:
        result = step()
        gradients = [
            one.grad.flatten() for one in workload.model.parameters() if one.grad is not None
        ]
        return torch.cat(gradients) if workload.trains else result.float()

    squares, total = dict.fromkeys(steps, 0.0), 0.0
    for _ in range(architecture.draws):
        architecture.vary()
        with torch.set_grad_enabled(workload.trains):
            exact = outcome(lambda: workload.step(workload.model))
        total += exact.square().sum().item()
        for name, step in steps.items():
            squares[name] += outcome(step).sub_(exact).square_().sum().item()
    return {name: (square / total) ** 0.5 for name, square in squares.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.zoo", description=__doc__)
    parser.add_argument("models", nargs="*", choices=[[], *ARCHITECTURES], metavar="MODEL")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--layers", type=int, default=Size.layers, help="blocks to keep of a stack")
    parser.add_argument("--small", action="store_true", help="narrow and random: no download")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    # The first compilation of a process pays for imports and for probing the compiler.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(99))

    print(_COLUMNS, "|---" * (_COLUMNS.count("|") - 1) + "|", sep="\n")
    passed = True
    for name in arguments.models or ARCHITECTURES:
        for task, dtype in itertools.product(arguments.tasks, arguments.dtypes):
            torch.manual_seed(0)
            architecture = ARCHITECTURES[name](Size(arguments.small, arguments.layers))
            label = name if architecture.pretrained else f"{name} (random)"
            try:
                cells = compare(architecture, task, DTYPES[dtype]).cells()
            except Exception as error:
                cells = [f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"]
            print(f"| {' | '.join([label, task, dtype, *cells])} |", flush=True)
            passed &= cells[-1] == "ok"
    sys.exit(not passed)


if __name__ == "__main__":
    main()
