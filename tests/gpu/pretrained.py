"""Trains two blocks of SmolLM2 in each recipe, on a GPU: python -m tests.gpu.pretrained

The compiled blocks must match the recipe in plain torch. A code magnifies the last bit of its
value, so the yardstick is how far the recipe moves when one bf16 rounding disturbs its input.
"""

import argparse
import copy
import functools
import sys
import warnings

import torch
import transformers
from torch import nn

from bench.prose import SMOL, prose_windows
from tests import recipes
from tests.eager import amp, relative_error
from tests.gpu.fixtures import on_gpu

_GPUS = {"e4m3": "H100", "int8": "A100"}
_BLOCKS, _STEPS, _BATCH = 2, 3, 2


def _in_plain_torch(model, recipe):
    for layer in model.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = functools.partial(recipes.linear, weight=layer.weight, recipe=recipe)
    return model


def _disturbed(model, recipe):
    table = model.model.embed_tokens
    table.register_forward_hook(lambda _, ids, x: x * (1 + (torch.rand_like(x) - 0.5) * 2**-8))
    return _in_plain_torch(model, recipe)


def _compiled(model, recipe):
    options = {"matmul": recipe[0], "scaling": recipe[1], "matmul_min_size": 0}
    for block in model.model.layers:
        block.compile(backend="fxcast", options=options, fullgraph=True)
    return model


def _train(model, batches):
    """Each step's loss, and its gradients of the blocks' matrices."""
    matrices = [one for one in model.model.layers.parameters() if one.dim() == 2]
    optimizer, steps = torch.optim.AdamW(model.model.layers.parameters(), lr=1e-4), []
    for ids in batches:
        with amp(device="cuda"):
            loss = model(ids, labels=ids, use_cache=False).loss
        model.zero_grad()
        loss.backward()
        steps.append((loss.item(), [one.grad.clone() for one in matrices]))
        optimizer.step()
    return steps


def _distances(steps, reference):
    """The largest of any step: of the loss, and of a matrix's gradient."""
    losses, gradients = [], []
    for (loss, got), (wanted, want) in zip(steps, reference, strict=True):
        losses.append(abs(loss / wanted - 1))
        gradients += map(relative_error, got, want)
    return torch.tensor(losses).max().item(), torch.tensor(gradients).max().item()


def _matches(pretrained, batches, recipe):
    torch.manual_seed(0)
    with on_gpu(_GPUS[recipe[0]]) as gpu:
        plain, *others = (
            _train(prepare(copy.deepcopy(pretrained).cuda(), recipe), batches.cuda())
            for prepare in (_in_plain_torch, _compiled, _disturbed, lambda model, _: model)
        )
        ours, disturbed, wide = (_distances(steps, plain) for steps in others)
        name = torch.cuda.get_device_name()
    holds = ours[1] <= 1.5 * disturbed[1] and ours[0] <= max(1.5 * disturbed[0], 2**-9)
    distances = (f"{loss:.2%}, {gradient:.1%}" for loss, gradient in (ours, disturbed, wide))
    cells = name, " ".join(recipe), gpu.products.total(), *distances, "yes" if holds else "NO"
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=_GPUS, default=list(_GPUS))
    formats = parser.parse_args().formats
    warnings.filterwarnings("ignore", "fxcast: torch has no")
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, num_hidden_layers=_BLOCKS
    )
    model.model.embed_tokens.requires_grad_(False)
    batches = prose_windows(SMOL)[: _STEPS * _BATCH].view(_STEPS, _BATCH, -1)
    print("The distances from the recipe in plain torch, of the loss and of the gradients:\n")
    print("| GPU | recipe | library calls | compiled | the recipe, disturbed | bf16 | matches |")
    print("|---" * 7 + "|")
    results = [_matches(model, batches, one) for one in recipes.RECIPES if one[0] in formats]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
