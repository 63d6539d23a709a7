"""8-bit saved activations through the whole backend."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxcast
from tests.eager import FP16, amp, assert_same, fxcast_compile, outputs_and_gradients
from tests.gpu.fixtures import DEVICES
from tests.ranks import run_ranks
from tests.tracing import GraphRecord, interpreting


class Block(nn.Sequential):
    def __init__(self, width=96):
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, 200), nn.SiLU(), nn.Linear(200, width)
        )

    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "error"), [("e4m3", 0.05), ("int8", 0.015)])
@pytest.mark.quick(device=["cpu"], name=["int8"])
def test_one_graph_serves_every_size(name, error, device):
    model = Block().to(device)
    compiled = fxcast_compile(model, activations=name, dynamic=True)
    with fxcast.explaining() as report:
        for shape in ((3, 70), (5, 33), (2, 2)):
            inputs = [torch.randn(*shape, 96, device=device, requires_grad=True)]
            got, want = (
                outputs_and_gradients(one, inputs, lambda: amp(device=device), model.parameters())
                for one in (compiled, model)
            )
            assert_same(got, want, error)
    assert len(report.graphs) == 1
    saved = {one["module"]: one for one in report.to_dict()["saved"] if one["what"].endswith(name)}
    assert (saved["1"]["bytes_before"], saved["1"]["bytes_after"]) == (84_000, 210 * (200 + 8))
    assert "Saved for backward: " in str(report)


@pytest.mark.long
def test_the_scaler_skips_a_step_that_overflowed():
    model, scaler = Block(128), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(256, 128)
    compiled = fxcast_compile(model, activations="int8")
    for gain, scale in ((1, 4), (1e6, 2)):
        model[1].weight.data[7] *= gain
        with amp(FP16):
            scaler.scale(compiled(x).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale


def test_a_memory_budget_counts_from_the_new_sizes():
    model, x = nn.Sequential(*(Block(128) for _ in range(2))), torch.randn(512, 128)

    def saved_bytes(budget):
        torch.compiler.reset()
        saved, backend = [], interpreting(GraphRecord(), activations="int8")
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t) or t, lambda t: t
        )
        with torch._functorch.config.patch(activation_memory_budget=budget), amp(), hooks:
            y = torch.compile(model, backend=backend)(x)
        size = sum(one.nbytes for one in saved if len(one) >= 512 and one is not x)
        return size, torch.autograd.grad(y.sum(), model[0][1].weight)

    (whole, want), (part, got) = saved_bytes(1), saved_bytes(0.5)
    assert part <= 0.55 * whole
    assert_same(got, want, 0.02)


def gradients_on_ranks():
    model = nn.Sequential(Block(), Block())
    torch.manual_seed(torch.distributed.get_rank())
    x, found = torch.randn(256, 96), []
    for is_sharded in (False, True):
        for options in ({}, {"activations": "int8"}):
            twin = copy.deepcopy(model)
            for block in twin:
                block.compile(backend=interpreting(GraphRecord(), **options))
                if is_sharded:
                    fully_shard(block, mesh=init_device_mesh("cpu", (2,)))
            wrapped = twin if is_sharded else nn.parallel.DistributedDataParallel(twin)
            with amp():
                loss = wrapped(x).square().sum()
            loss.backward()
            gradient = twin[0][3].weight.grad
            found.append(gradient.full_tensor() if is_sharded else gradient)
    return found


def test_ddp_and_fsdp_average_the_same_gradients():
    plain, narrow, plain_sharded, narrow_sharded = run_ranks(2, gradients_on_ranks)[0]
    assert not torch.equal(plain, narrow)
    assert_same(narrow, plain, 0.015)
    assert_same([plain_sharded, narrow_sharded], [plain, narrow], 1e-5)
