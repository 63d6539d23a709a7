"""8-bit products through the whole backend: generated code, caches and ranks."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fxcast
from fxcast.codegen.products.hardware import AMX_CPU
from fxcast.codegen.products.kernels import warn_of_emulation
from fxcast.passes.context import Machine
from tests import recipes
from tests.eager import (
    BF16,
    amp,
    assert_same,
    fxcast_compile,
    outputs_and_gradients,
    relative_error,
)
from tests.gpu.fixtures import needs_real_gpu
from tests.ranks import on_both_engines, run_ranks
from tests.tracing import UNPACKED

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")

INT8 = {"matmul": "int8", "matmul_min_size": 0}
TO_A_ROUNDING = 2**-8


@pytest.mark.parametrize(
    ("recipe", "dynamic", "cpu"),
    [
        (("int8", "row"), True, UNPACKED),
        (("int8", "row"), True, AMX_CPU),
        (("e4m3", "row"), False, UNPACKED),
        (("e4m3", "tensor"), False, UNPACKED),
        (("e4m3", "block"), True, UNPACKED),
    ],
    ids=lambda one: getattr(one, "name", str(one)),
)
@pytest.mark.quick(cpu=[AMX_CPU])
def test_generated_code_equals_the_reference(recipe, dynamic, cpu, monkeypatch):
    machine = replace(Machine.here(), cpu=cpu)  # its products are right on any CPU, if slow
    monkeypatch.setattr(Machine, "here", lambda: machine)
    options = {"matmul": recipe[0], "scaling": recipe[1], "matmul_min_size": 0}
    compiled = fxcast_compile(lambda x, w, b: F.linear(x * 2, w, b), dynamic=dynamic, **options)
    weights = [nn.Parameter(torch.randn(shape)) for shape in ((150, 200), (150,))]
    for rows in (70, 133) if dynamic else (70,):
        inputs = [torch.randn(rows, 200).requires_grad_(), *weights]
        got = outputs_and_gradients(compiled, inputs, amp)
        want = outputs_and_gradients(lambda x, *w: recipes.linear(x * 2, *w, recipe=recipe), inputs)
        assert_same(got, want, TO_A_ROUNDING)


@needs_real_gpu
@pytest.mark.parametrize("recipe", recipes.RECIPES, ids=str)
def test_cuda_graphs_replay_each_recipe(recipe):
    options = {"matmul": recipe[0], "scaling": recipe[1], "matmul_min_size": 0}
    layer = nn.Linear(512, 256).cuda()
    compiled = fxcast_compile(layer, **options, **{"triton.cudagraphs": True})
    for _ in range(4):
        x = torch.randn(128, 512, device="cuda")
        with amp(device="cuda"), torch.no_grad():
            want = recipes.linear(x, layer.weight, layer.bias, recipe=recipe)
            assert_same(compiled(x), want, TO_A_ROUNDING)


def test_emulation_warns_once():
    warn_of_emulation.cache_clear()
    layers = fxcast_compile(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), matmul="e4m3")
    with warnings.catch_warnings(record=True) as caught, amp(), torch.no_grad():
        warnings.simplefilter("always")
        layers(torch.randn(4, 8))
    assert sum("accuracy of 8 bits, and not their speed" in str(one.message) for one in caught) == 1


def test_the_caches_tell_apart_two_blocks_with_one_graph():
    model, x = nn.ModuleList(nn.Linear(32, 32) for _ in range(2)), torch.randn(8, 32)
    options = {"precision": {"1": "int8"}, "matmul_min_size": 0}
    with amp(), torch.no_grad():
        plain, narrow = (fxcast_compile(layer, **options)(x) for layer in model)
        assert_same(plain, model[0](x), 2**-9)
        assert_same(
            narrow, recipes.linear(x, *model[1].parameters(), recipe=("int8", "row")), 2**-9
        )


class Chain(nn.Sequential):
    """Inside DDP, Dynamo leaves torch's own `forward` alone."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def _converted(report):
    return sorted(one["what"] for one in report.to_dict()["rewritten"] if "int8" in one["what"])


def _parallel(strategy):
    """The error of a gradient against one process's 8 bits and 16 bits, and what was converted."""
    torch.manual_seed(0)
    model = Chain(nn.Linear(640, 512), nn.ReLU(), nn.Linear(512, 640))
    whole, x = copy.deepcopy(model), torch.randn(32, 640).requires_grad_()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if strategy == "DDP":
        compiled = fxcast_compile(DistributedDataParallel(model, bucket_cap_mb=1), **INT8)
    elif strategy == "FSDP2":
        model.compile(backend="fxcast", options=INT8)
        compiled = fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16))
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        compiled = fxcast_compile(model, **INT8)
    with fxcast.explaining() as report:
        with amp():
            results = [compiled(x), whole(x)]
        sum(one.float().square().sum() for one in results).backward()
    gradient = model[2].weight.grad
    gradient = gradient if strategy == "DDP" else gradient.full_tensor()
    return relative_error(gradient, whole[2].weight.grad), _converted(report)


def _planned_across_buckets():
    """DDP splits the graph between the layers, where the value is wider than it was traced."""
    model = Chain(*(nn.Linear(768, 768) for _ in range(3)))
    model, x = model.to(BF16), torch.randn(4, 768).to(BF16)
    plan = {"1": "fp32"}
    split = fxcast_compile(DistributedDataParallel(model, bucket_cap_mb=1), precision=plan)
    wide = F.linear(model[0](x).float(), *(one.float() for one in model[1].parameters()))
    with fxcast.explaining() as report:
        assert_same(split(x), model[2](wide.to(BF16)), 2**-9)
    assert report.to_dict()["graphs"] == 3


def _all_strategies():
    _planned_across_buckets()
    results = {}
    for strategy in ("DDP", "FSDP2", "tensor parallel"):
        torch.compiler.reset()
        results[strategy] = _parallel(strategy)
    return results


@on_both_engines
def test_each_kind_of_parallelism_has_all_its_products_converted(interpreted):
    for results in run_ranks(2, _all_strategies, interpreted=interpreted):
        for strategy, (error, converted) in results.items():
            assert converted == ["gradient in int8"] * 4 + ["product in int8"] * 2, strategy
            assert 0.004 < error < 0.03, strategy  # more than bf16's, and that of 8 bits
