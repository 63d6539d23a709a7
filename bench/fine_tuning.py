"""All the memory of a fine-tuning step of SmolLM2, and its time: python -m bench.fine_tuning

A step has 2,048 tokens, and includes the optimizer. Each contender compiles a function that gives
only the loss. The first of each group is stock Inductor.
"""

import argparse
import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import fxcast
from bench.memory import peak_bytes
from bench.prose import SMOL, prose_windows
from bench.settings import describe_machine, keep_freed_memory
from bench.timing import measure

_TOKENS = 2048


@dataclass(frozen=True)
class Recipe:
    backend: str = "fxcast"
    options: dict[str, Any] = field(default_factory=dict)
    base: str | None = None
    """The format of the frozen weights under LoRA. Without one, all weights train."""
    has_narrow_moments: bool = False
    checkpoints: bool = False

    def model(self) -> nn.Module:
        dtype = torch.bfloat16 if self.base else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
        if self.base not in (None, "bf16"):
            fxcast.shrink(model, self.base)
        if self.base:
            model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
        if self.checkpoints:
            model.gradient_checkpointing_enable()
            model.disable_input_require_grads()  # as `attach` does
        return model

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        from torchao.optim import AdamW8bit

        trained, rate = [one for one in model.parameters() if one.requires_grad], 1e-4
        if self.has_narrow_moments:
            return AdamW8bit(trained, rate)
        return torch.optim.AdamW(trained, 10 * rate if self.base else rate, fused=True)


RECIPES = {
    "full-inductor": Recipe("inductor"),
    "full-no-option": Recipe(),
    "full-int8": Recipe("fxcast", {"matmul": "int8", "activations": "int8"}, None, True),
    "lora-inductor": Recipe("inductor", base="bf16"),
    "lora-int4": Recipe("fxcast", {"activations": "int8"}, "int4"),
    "lora-inductor-checkpoints": Recipe("inductor", base="bf16", checkpoints=True),
    "lora-int4-checkpoints": Recipe(base="int4", checkpoints=True),
}


def _bytes(tensors: Any) -> int:
    def of(one: Tensor) -> int:
        if is_traceable_wrapper_subclass(one):
            return _bytes(getattr(one, name) for name in one.__tensor_flatten__()[0])
        return one.nbytes

    return sum(map(of, filter(torch.is_tensor, tensors)))


def _loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def _compare_gradients(ids: Tensor) -> None:
    model = Recipe().model().to(ids.device).train()

    def gradient(loss: Callable[..., Tensor], autocasts: bool = True) -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16, autocasts):
            result = loss(model, ids)
        return torch.cat([one.flatten() for one in torch.autograd.grad(result, model.parameters())])

    exact = gradient(_loss, autocasts=False).double()
    for name in ("eager", "fxcast"):
        loss = torch.compile(_loss, backend=name, dynamic=False, disable=name == "eager")
        print(f"{name}: {(gradient(loss) - exact).norm() / exact.norm():.2%} from fp32's")


def _prepared(recipe: Recipe, ids: Tensor) -> tuple[Callable[[], None], list[int]]:
    """Its step, and the bytes of the weights, of the moments and of the step's peak."""
    model = recipe.model().to(ids.device).train()
    optimizer = recipe.optimizer(model)
    loss = torch.compile(_loss, backend=recipe.backend, options=recipe.options, dynamic=False)

    def step() -> None:
        with torch.autocast(ids.device.type, torch.bfloat16):
            result = loss(model, ids)
        result.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    gc.collect()
    moments = _bytes(one for state in optimizer.state.values() for one in state.values())
    return step, [_bytes(model.parameters()), moments, peak_bytes(step, ids.device.type)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", choices=[[], *RECIPES], metavar="RECIPE")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gradients", action="store_true", help="gives their error with no option")
    arguments = parser.parse_args()
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # as `attach` does
    print(describe_machine(arguments.device))
    ids = prose_windows(SMOL).flatten()[None, :_TOKENS].to(arguments.device)
    if arguments.gradients:
        _compare_gradients(ids)
        return
    prepared = {name: _prepared(RECIPES[name], ids) for name in arguments.recipes or RECIPES}
    steps = {name: step for name, (step, _) in prepared.items()}
    timings = measure(steps, rounds=arguments.rounds, warm_up=False)
    print("| | weights | moments | the step's peak | all | time |", "|---" * 6 + "|", sep="\n")
    for name, (_, sizes) in prepared.items():
        cells = name, *(size >> 20 for size in (*sizes, sum(sizes))), timings[name]
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
