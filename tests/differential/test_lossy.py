"""The lossy contract of docs/numerics.md holds on hard data, against eager.

A network may magnify any error. So the yardstick is eager's own: how far bf16 is from fp32.

FXCAST_HARD=N runs N networks for each option. FXCAST_SEED chooses others.
"""

import os
import random
from collections import Counter

import pytest
import torch

from fxcast.codegen.products.hardware import AMX_CPU, PLAIN_CPU
from tests.differential import hard_data
from tests.differential.test_networks import PRODUCTS
from tests.eager import amp, no_weight_cache, relative_error
from tests.tracing import UNPACKED, GraphRecord, interpreting

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")

COUNT = int(os.environ.get("FXCAST_HARD", 2))
SEED = int(os.environ.get("FXCAST_SEED", 0))

TIMES_BF16 = {"int8": 8, "e4m3": 25}

CHECKPOINTED = PRODUCTS[-1]
"""With it a network may save nothing."""

OPTIONS = [
    *({"matmul": name} for name in ("int8", "e4m3")),
    *({option: name} for option in ("activations", "weights") for name in ("int8", "e4m3")),
    {"matmul": "int8", "activations": "int8"},
    {"matmul": "int8", "weights": "int8"},
]


def results(call, case, x, trains, enabled=True):
    """By name. Those with a row for each token hold only the real ones."""
    x, network = x.clone().requires_grad_(trains), case.network
    with no_weight_cache(), amp(enabled=enabled), torch.set_grad_enabled(trains):
        outputs = call(x, [block.mask.clone() for block in network.blocks])
    found = {f"rows of output {at}": y[case.is_token] for at, y in enumerate(outputs)}
    if not trains:
        return found
    seed = torch.randn(outputs[1].shape, generator=torch.Generator().manual_seed(1))
    seed = (seed * case.loudness * case.is_token[..., None]).to(outputs[1].dtype)
    named = {name: one for name, one in network.named_parameters() if one.requires_grad}
    of_x, *of_weights = torch.autograd.grad(outputs[1], [x, *named.values()], seed)
    found |= dict(zip(named, of_weights, strict=True))
    if named and not x[~case.is_token].any():  # loud padding coarsens a quiet channel's gradient
        found["first"] = found["first"] / case.channels
    return found | {"rows of the input's gradient": (of_x * case.channels)[case.is_token]}


def times_bf16(compiled, case, inputs, trains):
    """For each result that is finite in eager, our distance from eager over eager's from fp32."""
    ours, own = Counter(), Counter()
    for x in inputs:
        got, eager = (results(one, case, x, trains) for one in (compiled, case.network))
        exact = results(case.network, case, x, trains, enabled=False)
        for name, want in eager.items():
            if want.isfinite().all():
                assert got[name].isfinite().all(), name
                ours[name] += relative_error(got[name], want) ** 2
                own[name] += relative_error(exact[name], want) ** 2
    assert sum(name.startswith("rows") for name in ours) == 2 + trains
    return {name: (ours[name] / own[name]) ** 0.5 for name in ours}


@pytest.mark.parametrize("number", range(COUNT))
@pytest.mark.parametrize("options", OPTIONS, ids=lambda one: "+".join(map("-".join, one.items())))
def test_hard_data_costs_no_more_than_the_contract_says(options, number):
    draw = random.Random(f"{SEED} {options} {number}")
    torch.manual_seed(draw.getrandbits(32))
    case, trains = hard_data.case(draw, "weights" in options), "weights" not in options
    cpu = draw.choice((PLAIN_CPU, UNPACKED, AMX_CPU)) if trains else AMX_CPU
    record = GraphRecord()
    backend = interpreting(record, **options, matmul_min_size=0, cpu=cpu)
    compiled = torch.compile(case.network, backend=backend, fullgraph=True)
    got = results(compiled, case, case.x, trains)
    is_lossy = any(one.schemes for stage in record.stages for one in stage.decisions)
    products = [one.product for one in (case.network, *case.network.blocks)]
    assert is_lossy or (CHECKPOINTED in products and "activations" in options)

    # One loud token may make up a whole result. So a miss is judged again, on 16 such inputs.
    bound, inputs = max(TIMES_BF16[name] for name in options.values()), [case.x]
    if max(times_bf16(compiled, case, inputs, trains).values()) > bound:
        inputs += [case.x * torch.randn(case.x.shape).sign() for _ in range(15)]
        errors = times_bf16(compiled, case, inputs, trains)
        assert max(errors.values()) <= bound, errors

    # Other rows change no bit of a row's results.
    others = torch.rand(case.is_token.shape) < 0.5
    changed = torch.where(others[..., None], case.x * torch.randn_like(case.x) * 50, case.x)
    again, same = results(compiled, case, changed, trains), ~others[case.is_token]
    for name in (one for one in got if one.startswith("rows")):
        assert torch.equal(again[name][same], got[name][same]), name
