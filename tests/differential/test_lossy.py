"""The lossy contract of docs/numerics.md holds on hard data, against eager.

A network may magnify any error. So the yardstick is eager's own: how far bf16 is from fp32.

FXCAST_HARD=N runs N networks for each option. FXCAST_SEED chooses others.
"""

import os
import random

import pytest
import torch

from fxcast.codegen.products.hardware import AMX_CPU, PLAIN_CPU
from tests.differential import hard_data
from tests.eager import amp, no_weight_cache
from tests.tracing import UNPACKED, GraphRecord, interpreting

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")

COUNT = int(os.environ.get("FXCAST_HARD", 2))
SEED = int(os.environ.get("FXCAST_SEED", 0))

TIMES_BF16 = {"int8": 8, "e4m3": 25, "mxfp8": 25}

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
    got, eager = (results(one, case, case.x, trains) for one in (compiled, case.network))
    exact = results(case.network, case, case.x, trains, enabled=False)

    assert any(one.schemes for stage in record.stages for one in stage.decisions)
    errors = {}
    for name, want in eager.items():
        if want.isfinite().all():
            assert got[name].isfinite().all(), name
            ours, own = ((one[name].double() - want).norm() for one in (got, exact))
            errors[name] = float(ours / own)
    assert sum(name.startswith("rows") for name in errors) == 2 + trains
    assert max(errors.values()) <= max(TIMES_BF16[name] for name in options.values()), errors

    # Other rows change no bit of a row's results.
    others = torch.rand(case.is_token.shape) < 0.5
    changed = torch.where(others[..., None], case.x * torch.randn_like(case.x) * 50, case.x)
    again, same = results(compiled, case, changed, trains), ~others[case.is_token]
    for name in (one for one in got if one.startswith("rows")):
        assert torch.equal(again[name][same], got[name][same]), name
