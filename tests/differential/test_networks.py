"""Random networks with 8-bit products equal their recipe in plain torch.

A code magnifies the last bit of a sum. So the reference of each layer reads the compiled network's
own values, and gradients flow through one layer.

FXCAST_NETWORKS=N runs N through the passes, and N/10 on GPUs. FXCAST_SEED chooses others.
"""

import functools
import itertools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxcast.codegen.products.hardware import AMX_CPU, PLAIN_CPU
from tests import recipes
from tests.eager import BF16, FP16, FP32, amp, assert_same, outputs_and_gradients
from tests.gpu.fixtures import on_gpus
from tests.gpu.models import MODELS
from tests.tracing import UNPACKED, GraphRecord, interpreting

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")

COUNT = int(os.environ.get("FXCAST_NETWORKS", 3))
SEED = int(os.environ.get("FXCAST_SEED", 0))

WIDTHS = (2, 7, 16, 48, 130, 257)
PRODUCTS = (
    F.linear,
    lambda x, w: x @ w.T,
    lambda x, w: torch.einsum("btk,nk->btn", x, w),
    lambda x, w: (w @ x.flatten(0, 1).T).T.unflatten(0, x.shape[:2]),
    lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False),
)
AFTER = (lambda x: x, lambda x: x.flip(-1), lambda x: x[:, 1:], lambda x: x.float() * 3)
BEFORE = (*AFTER, torch.relu, torch.tanh, lambda x: x * (x > 0.25))


def network(draw, device):
    """A function of the inputs and of the products to use, those products, and the inputs."""
    dtype = draw.choice((BF16, FP16))
    widths = [draw.choice(WIDTHS)]
    x = torch.randn(draw.choice((1, 3)), draw.choice((9, 50)), widths[0]).to(device)
    steps, weights = [], []
    for _ in range(draw.randint(1, 4)):
        source = draw.randrange(len(widths))
        widths.append(draw.choice(WIDTHS))
        weight = torch.randn(widths[-1], widths[source]) / widths[source] ** 0.5
        weights.append(
            nn.Parameter(weight.to(device, draw.choice((FP32, dtype))), draw.random() < 0.8)
        )
        steps.append((source, draw.choice(BEFORE), draw.choice(AFTER)))

    inputs = [
        (source, before is BEFORE[0] or at) for at, (source, before, _) in enumerate(steps, 2)
    ]
    siblings = [
        [other for other, theirs in enumerate(inputs) if theirs == own and other != at]
        for at, own in enumerate(inputs)
    ]

    def run(products, x, *weights, given=None):
        values = []
        for at, (source, before, after) in enumerate(steps):
            read = (given or values)[source - 1].detach() if source else x
            named = {"siblings": [weights[one] for one in siblings[at]]} if given else {}
            values.append(after(products[at](before(read), weights[at], **named)))
        return values

    products = [draw.choice(PRODUCTS) for _ in steps]
    return run, products, [x.requires_grad_(draw.random() < 0.8), *weights], dtype


def assert_equals_its_recipe(number, device, compiler):
    """`compiler(draw, options)` gives the arguments of `torch.compile`."""
    draw = random.Random(f"{SEED} {number}")
    torch.manual_seed(draw.getrandbits(32))
    run, products, inputs, dtype = network(draw, device)
    recipe = draw.choice(recipes.RECIPES)
    references = [functools.partial(recipes.linear, recipe=recipe, dtype=dtype)] * len(products)
    how = compiler(draw, {"matmul": recipe[0], "scaling": recipe[1], "matmul_min_size": 0})
    compiled = torch.compile(run, **how, fullgraph=True, dynamic=draw.random() < 0.25)
    region = functools.partial(amp, dtype, device=device)
    got = outputs_and_gradients(functools.partial(compiled, products), inputs, region)
    want = outputs_and_gradients(functools.partial(run, references, given=got), inputs)
    assert_same(got, want, 2**-8)


@pytest.mark.parametrize("number", range(COUNT))
def test_a_network_equals_its_recipe(number):
    def through_the_passes(draw, options):
        cpu = draw.choice((PLAIN_CPU, UNPACKED, AMX_CPU))
        return {"backend": interpreting(GraphRecord(), **options, cpu=cpu)}

    assert_equals_its_recipe(number, "cpu", through_the_passes)


@on_gpus(
    "number",
    list(zip(itertools.cycle(MODELS), range(max(COUNT // 10, 2)))),
    quick=None if COUNT >= 10 else [],
)
def test_a_network_equals_its_recipe_on_a_gpu(gpu, number):
    assert_equals_its_recipe(
        number, "cuda", lambda _, options: {"backend": "fxcast", "options": options}
    )
