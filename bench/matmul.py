"""Times a Llama block with 8-bit products, beside Inductor and torchao: python -m bench.matmul

On a GPU the block has Llama-3-8B's size. With --zoo, it times the zoo with and without int8.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator

import torch
import transformers
from torch import Tensor, nn

import fxcast
from bench.architectures import ARCHITECTURES, Size
from bench.contenders import CONTENDERS
from bench.layers import LlamaBlock, stepper, with_torchao
from bench.prose import SMOL, prose_windows
from bench.settings import describe_machine, keep_freed_memory
from bench.timing import measure
from bench.zoo import TASKS, workload_of
from fxcast.passes.context import emulated_dtypes

# The width, the hidden width, the sequences and their length.
_SIZES = {"cpu": (1024, 3584, 4, 256), "cuda": (4096, 14336, 4, 4096)}
_RECIPES = {
    "cpu": [("int8", "row")],
    "cuda": [("e4m3", "row"), ("e4m3", "tensor"), ("e4m3", "block"), ("int8", "row")],
}


class _SmolLM2(nn.Module):
    """The whole model, with its head and its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        self.ids = prose_windows(SMOL)[:8].view(1, -1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.model(self.ids, labels=self.ids, use_cache=False).loss


def _contenders(
    model: nn.Module, x: Tensor, trains: bool, peers: bool, without: list[str]
) -> Iterator[tuple[str, Callable]]:
    """The first is stock Inductor in the dtype that it is fastest in."""
    has_bf16 = x.is_cuda or torch.bfloat16 not in emulated_dtypes()
    yield f"Inductor, {'bf16' if has_bf16 else 'fp32'}", stepper(model, x, trains, has_bf16)
    yield "fxcast, no option", stepper(model, x, trains, backend="fxcast")
    if without:
        options = {"matmul": _RECIPES[x.device.type][0][0], "disable": without}
        yield "fxcast, without those", stepper(model, x, trains, backend="fxcast", options=options)
    for codes, scaling in _RECIPES[x.device.type]:
        options = {"matmul": codes, "scaling": scaling}
        yield (
            f"fxcast, {codes} {scaling}",
            stepper(model, x, trains, backend="fxcast", options=options),
        )
        if peers and scaling != "block":
            peer = with_torchao(model, codes, scaling, trains)
            yield f"torchao, {codes} {scaling}", stepper(peer, x, trains)


def _zoo() -> None:
    transformers.logging.set_verbosity_error()
    for (name, build), task in itertools.product(ARCHITECTURES.items(), TASKS):
        torch.compiler.reset()
        workload = workload_of(build(Size()), task)
        steps = {one: CONTENDERS[one].stepper(workload, "cpu") for one in ("fxcast", "int8")}
        with fxcast.explaining() as report:
            steps["int8"]()
        converted = sum(one.what.endswith(" in int8") for one in report.decisions())
        gain = ""
        if converted:  # else the graphs are the same
            plain, narrow = measure(steps, budget=3).values()
            gain = f", {plain.median / narrow.median:.2f}x"
        print(f"{name}, {task}: {converted} products converted{gain}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=_SIZES, default="cpu")
    parser.add_argument("--no-torchao", action="store_true")
    parser.add_argument("--smollm2", action="store_true", help="trains the whole of SmolLM2")
    parser.add_argument("--without", nargs="+", default=[], metavar="PASS", help="adds a contender")
    parser.add_argument("--zoo", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch._dynamo.config.recompile_limit = 64
    print(describe_machine(arguments.device))
    if arguments.zoo:
        _zoo()
        return
    width, hidden, *tokens = _SIZES[arguments.device]
    with torch.device(arguments.device):
        model, x = LlamaBlock(width, hidden), torch.randn(*tokens, width)
    if arguments.smollm2:
        model, x = _SmolLM2(), torch.zeros(())
    with torch.no_grad():
        exact = model(x) - x
    for task in ("training",) if arguments.smollm2 else ("training", "inference"):
        steps, errors = {}, {}
        how = task == "training", not arguments.no_torchao, arguments.without
        for name, step in _contenders(model, x, *how):
            try:
                errors[name] = ((step().detach() - x - exact).norm() / exact.norm()).item()
                steps[name] = step
            except Exception as error:
                if "fxcast" in name:
                    raise
                print(f"{task}, {name} fails: {str(error).strip().splitlines()[0]}")
        timings = measure(steps, rounds=101, budget=10)
        for name, timing in timings.items():
            gain = next(iter(timings.values())).median / timing.median
            print(f"{task:10}{name:22}{timing!s:>16}{gain:7.2f}x   error {errors[name]:.1e}")


if __name__ == "__main__":
    main()
