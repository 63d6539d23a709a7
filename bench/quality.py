"""What 8 bits cost in accuracy: python -m bench.quality [SECTION ...]

Every product but the head's is converted, whatever its size. Language models read the prose of
Python's own manual, of which every fifth window is held out.
"""

import argparse
import copy
import functools
import statistics
import warnings
from collections.abc import Callable, Sequence

import torch
import transformers
from torch import Tensor, nn

import fxcast
from bench import convergence
from bench.fine_tuning import RECIPES, Recipe
from bench.prose import GPT2, SMOL, prose_windows
from fxcast.layers import layers_of

_BERT = "google-bert/bert-base-uncased"
_PRETRAINED = ("distilbert/distilgpt2", GPT2, SMOL)
_RECIPES = ("int8-row", "e4m3-row", "e4m3-block", "int8-block", "mxfp8")
_BATCH, _HELD_OUT_BATCHES, _SEEDS = 2, 16, 3


class _UnderAutocast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Tensor, **kwargs: object) -> object:
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(*args, **kwargs)


def _in_recipe(model: nn.Module, recipe: str) -> nn.Module:
    """Compiles the blocks one by one, so that they share a graph."""
    options: dict[str, object] = {}
    if recipe in RECIPES:
        options = {**RECIPES[recipe].options, "matmul_min_size": 0}
    elif recipe.endswith(("-weights", "-activations")):
        name, option = recipe.split("-")
        options = {option: name}
    elif recipe != "bf16":
        matmul, _, scaling = recipe.partition("-")
        options = {"matmul": matmul, "scaling": scaling or "row", "matmul_min_size": 0}
    torch.compiler.reset()
    for block in next(one for one in model.modules() if isinstance(one, nn.ModuleList)):
        block.compile(backend="fxcast", options=options, dynamic=False, fullgraph=True)
    return _UnderAutocast(model)


def _language_model(name: str, recipe: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, its training windows, and the held-out batches."""
    windows = prose_windows(name)
    held_out = windows[::5].split(_BATCH)[:-1][::3][:_HELD_OUT_BATCHES]
    kind = transformers.AutoModelForMaskedLM if name == _BERT else transformers.AutoModelForCausalLM
    own = RECIPES.get(recipe)
    model = (own.model() if own else kind.from_pretrained(name, dtype=torch.float32)).eval()
    training = windows[torch.arange(len(windows)) % 5 > 0]
    return _in_recipe(model, recipe), training, torch.stack(held_out)


def _loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(ids, labels=ids, use_cache=False).loss


@torch.no_grad()
def _mean_loss(model: nn.Module, batches: Tensor) -> float:
    return statistics.mean(_loss(model, ids).item() for ids in batches)


def _pretrained(recipe: str, name: str) -> float:
    model, _, held_out = _language_model(name, recipe)
    return _mean_loss(model, held_out)


def _scratch(recipe: str, seed: int) -> float:
    torch.manual_seed(seed)
    model = _in_recipe(convergence.Transformer(), recipe)
    return convergence.train(model, torch.Generator().manual_seed(seed), 16, 300)["held out"]


def _fine_tune(recipe: str, seed: int, steps: int = 30) -> float:
    torch.manual_seed(seed)
    model, training, held_out = _language_model(SMOL, recipe)
    optimizer = RECIPES.get(recipe, Recipe()).optimizer(model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(seed))
    for ids in training[order].split(_BATCH)[:steps]:
        _loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return _mean_loss(model, held_out)


def _gradient(recipe: str, name: str) -> Tensor:
    if name == "ViT":
        torch.manual_seed(0)
        vit = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
        model = _in_recipe(vit.eval(), recipe)
        model(torch.randn(4, 3, 224, 224), labels=torch.arange(4)).loss.backward()
    else:
        model, training, _ = _language_model(name, recipe)
        _loss(model, training[20 : 20 + _BATCH]).backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


def _compare_gradients(recipes: Sequence[str]) -> None:
    for name in (GPT2, SMOL, _BERT, "ViT"):
        plain = _gradient("bf16", name).double()
        errors = {one: (_gradient(one, name) - plain).norm() / plain.norm() for one in recipes}
        print(name, *(f"{one} {error:.1%}" for one, error in errors.items()), sep=", ", flush=True)


def _rounded_as_q4_0(model: nn.Module) -> None:
    for layer in layers_of(model):
        if not layer.is_head:
            blocks = layer.matrix.reshape(-1, 32)
            step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
            layer.matrix.copy_(((blocks / step).round().clamp(-8, 7) * step).view_as(layer.matrix))


@torch.no_grad()
def _compare_shrunk(_: Sequence[str]) -> None:
    """The KL divergence from the fp32 model, on 2,048 tokens. Calibration takes 2,048 others."""
    for name in (GPT2, SMOL):
        windows = prose_windows(name)
        held_out, batches = windows[::5][::6][:16], windows[1::5][::6][:16].split(4)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        want = model(held_out).logits.log_softmax(-1)
        ways: dict[str, Callable[[nn.Module], None]] = {
            "plain rounding": _rounded_as_q4_0,
            "int4": functools.partial(fxcast.shrink, format="int4"),
            "int4, calibrated": functools.partial(
                fxcast.shrink, format="int4", calibration=batches
            ),
            "int8": functools.partial(fxcast.shrink, format="int8"),
        }
        for label, change in ways.items():
            change(changed := copy.deepcopy(model))
            got = changed(held_out).logits.log_softmax(-1)
            divergence = (want.exp() * (want - got)).sum(-1).mean()
            print(f"{name}, {label}: {divergence:.4f}", flush=True)


def _compare(run: Callable[..., float], cases: Sequence[object], recipes: Sequence[str]) -> None:
    plain = [run("bf16", case) for case in cases]
    print("| | " + " | ".join(map(str, cases)) + " |", "|---" * (len(cases) + 1) + "|", sep="\n")
    print("| bf16 | " + " | ".join(f"{loss:.4f}" for loss in plain) + " |", flush=True)
    for recipe in recipes:
        gaps = (run(recipe, case) / loss - 1 for case, loss in zip(cases, plain, strict=True))
        print(f"| {recipe} | " + " | ".join(f"{gap:+.2%}" for gap in gaps) + " |", flush=True)


_SECTIONS = {
    "pretrained": functools.partial(_compare, _pretrained, _PRETRAINED),
    "scratch": functools.partial(_compare, _scratch, range(_SEEDS)),
    "fine_tune": functools.partial(_compare, _fine_tune, range(_SEEDS)),
    "gradients": _compare_gradients,
    "shrunk": _compare_shrunk,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=[[], *_SECTIONS], metavar="SECTION")
    parser.add_argument(
        "--recipes",
        nargs="+",
        default=_RECIPES,
        help="FORMAT or FORMAT-SCALING for products, FORMAT-weights, FORMAT-activations, "
        "or for fine_tune one of bench.fine_tuning",
    )
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "fxcast: torch has no")
    for name in arguments.sections or _SECTIONS:
        print(f"\n{name}\n")
        _SECTIONS[name](arguments.recipes)


if __name__ == "__main__":
    main()
