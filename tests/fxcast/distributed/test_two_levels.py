"""Ranks that pass for several hosts."""

import copy
import os
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import fxcast.distributed as fd
from fxcast.codegen.codec import CHUNK
from fxcast.distributed.channel import channel_for
from tests.eager import BF16, relative_error
from tests.fxcast.distributed.test_fsdp import sharded, step
from tests.ranks import run_ranks

FP8 = {"wire": "e4m3", "wire_min_bytes": 0}


def everyones(size, dtype=torch.float32):
    return torch.randn(4, size, generator=torch.Generator().manual_seed(size)).to(dtype)


def assert_same_on_all(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, tensor)


def functions(hosts):
    rank = dist.get_rank()
    for size, dtype in ((4, torch.float32), (9004, torch.float32), (3000, BF16)):
        inputs = everyones(size, dtype)
        total, part = inputs[rank].clone(), inputs.new_empty(size // 4)
        fd.all_reduce(total, dist.ReduceOp.AVG, **FP8, hosts=hosts)
        assert relative_error(total, inputs.float().mean(0)) < 0.04
        assert_same_on_all(total)
        fd.reduce_scatter_tensor(part, inputs[rank], async_op=True, **FP8, hosts=hosts).wait()
        assert relative_error(part, inputs.float().sum(0).chunk(4)[rank]) < 0.04
        flat, levelled = torch.empty_like(inputs), torch.empty_like(inputs)
        fd.all_gather_into_tensor(flat, inputs[rank], **FP8)
        fd.all_gather_into_tensor(levelled, inputs[rank], **FP8, hosts=hosts)
        assert torch.equal(flat, levelled)


def bytes_to_the_other_host(hosts):
    channel, sent = channel_for(dist.group.WORLD, torch.device("cpu")), Counter()

    def exchange(receives, sends):
        sent.update(
            {peer // 2: one.nbytes + sends[peer ^ 1].nbytes for peer, one in enumerate(sends)}
        )
        return type(channel)._exchange(channel, receives, sends)

    channel._exchange = exchange
    fd.all_reduce(torch.ones(1 << 16), **FP8, hosts=hosts)
    del channel._exchange
    return sent[1 - dist.get_rank() // 2]


def replicated(**settings):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(61, 61), nn.Tanh(), nn.Linear(61, 7), nn.Linear(7, 3))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.002)
    return model, settings and fd.compress(model, **FP8, **settings)


def gradient(model):
    model.zero_grad()
    model(everyones(61)[dist.get_rank()]).square().sum().backward()
    return torch.cat([one.grad.flatten() for one in model.parameters()])


def ddp():
    want, (model, handle) = gradient(replicated()[0]), replicated(hosts="launcher")
    steps = torch.stack([gradient(model) for _ in range(30)])
    assert relative_error(steps.mean(0), want) < 0.005 < relative_error(steps[0], want) < 0.04
    assert_same_on_all(steps)
    # Its buckets are those of a first step again.
    resumed, fresh = replicated(hosts="launcher")
    fresh.load_state_dict(copy.deepcopy(handle.state_dict()))
    assert torch.equal(gradient(resumed), gradient(model))
    with pytest.raises(ValueError, match="hosts setting"):
        replicated(hosts=None)[1].load_state_dict(handle.state_dict())


def fsdp(mesh_shape):
    want, model = step(sharded(mesh_shape))[1], sharded(mesh_shape)
    handle = fd.compress(model, **FP8, error_feedback=True, hosts="launcher")
    steps = torch.stack([step(model)[1] for _ in range(30)])
    assert relative_error(steps.mean(0), want) < 0.005 < relative_error(steps[0], want) < 0.04
    return set(handle.stats()["per_rank"]["skipped"]) - {"all_gather=True is not set"}


def refusals():
    with pytest.raises(ValueError, match="'hosts' takes 'launcher'"):
        fd.all_reduce(torch.ones(4), **FP8, hosts=True)
    with pytest.raises(fd.RankMismatchError, match="hosts is None on rank 0"):
        fd.all_reduce(torch.ones(4), **FP8, hosts="launcher" if dist.get_rank() else None)
    os.environ["LOCAL_WORLD_SIZE"] = "3"
    with pytest.raises(ValueError, match="there are 1 and 3"):
        fd.all_reduce(torch.ones(4), **FP8, hosts="launcher")


def everything():
    os.environ["LOCAL_WORLD_SIZE"], CHUNK["cpu"] = "2", 8192
    functions("launcher")
    functions(DeviceMesh("cpu", [[0, 2], [1, 3]]))
    share = bytes_to_the_other_host("launcher") / bytes_to_the_other_host(None)
    ddp()
    skipped = [fsdp(None), fsdp((2, 2))]
    refusals()
    return share, skipped


def test_two_levels_halve_the_bytes_between_hosts_and_all_ranks_agree():
    for share, skipped in run_ranks(4, everything):
        assert 0.49 < share < 0.52
        assert skipped == [set(), {"its ranks are on one host"}]


def unequal_levels():
    CHUNK["cpu"], inputs = 8192, torch.randn(6, 6006)
    own = inputs[dist.get_rank()]
    for ranks_a_host in "23":
        os.environ["LOCAL_WORLD_SIZE"] = ranks_a_host
        total, part, gathered = own.clone(), torch.empty(1001), torch.empty_like(inputs)
        fd.all_reduce(total, **FP8, hosts="launcher")
        fd.reduce_scatter_tensor(part, own, **FP8, hosts="launcher")
        fd.all_gather_into_tensor(gathered, own, **FP8, hosts="launcher")
        assert_same_on_all(total)
        wanted = inputs.sum(0), inputs.sum(0).chunk(6)[dist.get_rank()], inputs
        yield from map(relative_error, (total, part, gathered), wanted)


def largest_error():
    return max(unequal_levels())


def test_three_hosts_of_two_ranks_and_two_of_three():
    assert 0.01 < max(run_ranks(6, largest_error)) < 0.04
