"""Collectives of CUDA tensors, in compiled graphs and outside them."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxcast
import fxcast.distributed as fd
from fxcast.codegen.codec import codec_for
from fxcast.codegen.placement import Layout
from fxcast.distributed import algorithms
from fxcast.distributed.agreement import agree
from fxcast.distributed.channel import channel_for
from fxcast.distributed.route import Route
from tests import recipes
from tests.eager import amp, assert_same, fxcast_compile, relative_error
from tests.fxcast.distributed.test_compiled import FP8, every_collective, own_input
from tests.gpu.fixtures import needs_real_gpu, on_gpu, skip_without
from tests.ranks import run_ranks


def _with_a_gpu(function):
    with on_gpu():
        return function()


def on_two_ranks(function):
    skip_without()
    return run_ranks(2, _with_a_gpu, function)


def _in_a_graph():
    compiled, errors = fxcast_compile(every_collective, fullgraph=True, dynamic=True, **FP8), []
    for rows in (12, 24):
        got, want = compiled(own_input(rows).cuda()), every_collective(own_input(rows))
        errors += [relative_error(a.cpu(), b + 0) for a, b in zip(got, want, strict=True)]
    return errors, [(one + 0).cpu() for one in got[:7]]


@pytest.mark.long
def test_a_graphs_collectives_are_compressed_at_any_size():
    results = on_two_ranks(_in_a_graph)
    for errors, replicated in results:
        assert 0.01 < min(errors) <= max(errors) <= 0.045
        assert_same(replicated, results[0][1])


def _from_wire_to_product():
    def layer(x, weight):
        return F.linear(functional.all_gather_tensor(x, 0, dist.group.WORLD), weight)

    x, weight = torch.randn(2, 16, 256).cuda(), nn.Parameter(torch.randn(64, 256).cuda())
    compiled = fxcast_compile(
        layer, fullgraph=True, matmul="e4m3", matmul_min_size=0, same_graphs=True
    )
    with fxcast.explaining() as report, amp(device="cuda"), torch.no_grad():
        got = compiled(x[dist.get_rank()], weight)
    assert_same(got, recipes.linear(x.flatten(0, 1), weight, recipe=("e4m3", "row")), 2**-8)
    return [one.what for one in report.decisions() if "gathered" in one.what]


def test_a_product_takes_the_codes_that_were_gathered():
    assert on_two_ranks(_from_wire_to_product) == [["gathered in 8 bits"]] * 2


def _two_ranks_on_one_gpu():
    """gloo moves the bytes here, since NCCL wants a GPU for each rank."""
    inputs = torch.randn(2, 2, 70_001, generator=torch.Generator().manual_seed(0)).cuda()
    own, options = inputs[dist.get_rank()], {"wire": "e4m3", "wire_min_bytes": 0}
    total, first, gathered = own.clone(), own.clone(), torch.empty_like(inputs)
    part, swapped = torch.empty_like(own[0]), torch.empty_like(own)
    works = [
        fd.all_reduce(total, async_op=True, **options),
        fd.broadcast(first, 0, async_op=True, **options),
        fd.all_gather_into_tensor(gathered, own, async_op=True, **options),
        fd.reduce_scatter_tensor(part, own, async_op=True, **options),
        fd.all_to_all_single(swapped, own, async_op=True, **options),
    ]
    assert all(work.wait() for work in works)
    want = (
        inputs.sum(0),
        inputs[0],
        inputs,
        inputs.sum(0)[dist.get_rank()],
        inputs[:, dist.get_rank()],
    )
    errors = list(map(relative_error, (total, first, gathered, part, swapped), want))

    model, x = (
        nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64)).cuda(),
        own[0, :2048].view(32, 64),
    )
    plain, compressed = (DistributedDataParallel(copy.deepcopy(model)) for _ in range(2))
    fd.compress(compressed, wire_min_bytes=0)
    for each in (plain, compressed):
        each(x).square().sum().backward()
    return [*errors, relative_error(*(each.module[0].weight.grad for each in (compressed, plain)))]


def test_collectives_and_ddp_on_cuda_tensors():
    for errors in on_two_ranks(_two_ranks_on_one_gpu):
        assert 0.01 < min(errors) <= max(errors) <= 0.045


def _one_rank_on_nccl():
    x = torch.randn(300_001, device="cuda")
    channel, codec = channel_for(dist.new_group(backend="nccl"), x.device), codec_for("e4m3")
    results = [x.clone(), x.clone(), torch.empty_like(x), torch.empty_like(x)]

    def job():
        agree(channel, {"wire": "e4m3"})
        Route(channel, Layout.one_host(1)).all_reduce(codec, results[0], 1.0)
        algorithms.broadcast(channel, codec, results[1], 0, Layout.one_host(1))
        algorithms.all_gather(channel, codec, results[2], x)
        algorithms.reduce_scatter(channel, codec, results[3], x, 1.0)

    channel.submit(job, results).wait()
    return [relative_error(result, x) for result in results]


@needs_real_gpu
def test_the_algorithms_run_on_nccl():
    (errors,) = run_ranks(1, _one_rank_on_nccl)
    assert 0.01 < min(errors) <= max(errors) <= 0.04
