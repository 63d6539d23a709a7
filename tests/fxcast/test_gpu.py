"""The backend and the collectives on a real GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxcast
import fxcast.distributed as fd
from fxcast.codegen.codec import codec_for
from fxcast.distributed import algorithms
from fxcast.distributed.agreement import agree
from fxcast.distributed.channel import channel_for
from fxcast.distributed.route import Route
from tests.codegen.oracle import needs_gpu
from tests.eager import (
    BF16,
    FP16,
    ONE_BF16_ROUNDING,
    amp,
    assert_matches_eager,
    assert_same,
    no_weight_cache,
    outputs_and_gradients,
    relative_error,
)
from tests.fxcast.test_roundings import USER_ROUNDINGS, chain, edges
from tests.ranks import run_ranks

pytestmark = needs_gpu


def gpu_amp(dtype=BF16, enabled=True):
    return amp(dtype, enabled, "cuda")


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.LayerNorm(96), nn.Linear(96, 64)).cuda()


def rows(*shape):
    return torch.randn(shape or (32, 64), device="cuda", requires_grad=True)


@pytest.mark.parametrize("name", USER_ROUNDINGS)
def test_a_rounding_that_the_user_wrote_survives(name):
    assert_matches_eager(USER_ROUNDINGS[name], [edges().cuda()])


def test_strict_numerics_round_after_every_op():
    x, y = torch.randn(2, 999, device="cuda", dtype=BF16)
    assert_matches_eager(chain, [x, y], numerics="strict")


def test_regions_of_two_dtypes_and_an_island():
    def regions(x, w):
        with gpu_amp(FP16):
            inner = (x @ w).softmax(-1)
        with gpu_amp(enabled=False):
            return inner, x @ w

    got = assert_matches_eager(regions, [rows(), rows(64, 64)], region=gpu_amp, tolerance=1e-4)
    assert got[0].dtype == torch.float32


def test_a_convolution_trains():
    net = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 1)).cuda()
    assert_matches_eager(net, [rows(2, 8, 9, 9)], region=gpu_amp, tolerance=ONE_BF16_ROUNDING)


def test_the_float8_idiom_runs_in_our_kernel():
    def to_float8(x, scale):
        return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    inputs = [torch.randn(512, 512, device="cuda", dtype=BF16), torch.tensor(99.0, device="cuda")]
    with fxcast.explaining() as report:
        assert_matches_eager(to_float8, inputs)
    assert report.cast_counts()["in fxcast kernels"] == 2


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_weights_that_change_between_steps_are_seen(mode):
    model, x = mlp(), rows()
    compiled, parameters = torch.compile(model, backend="fxcast", mode=mode), [*model.parameters()]
    for _ in range(4):
        with no_weight_cache():
            want = copy.deepcopy(
                [y.detach() for y in outputs_and_gradients(model, [x], gpu_amp, parameters)]
            )
        assert_same(
            outputs_and_gradients(compiled, [x], gpu_amp, parameters), want, 2 * ONE_BF16_ROUNDING
        )
        with torch.no_grad(), gpu_amp():
            for _ in range(3):
                assert_same(compiled(x), want[0], ONE_BF16_ROUNDING)
        model[0].weight.data.mul_(-1.5)


def test_relaunches_keep_sizes_and_alignments_apart():
    base = torch.randn((1 << 20) + 9, device="cuda")
    for _ in range(2):
        for x in (base, base[1:], base[:100], base[3:50], base[4:]):
            assert torch.equal(fxcast.cast(x, BF16), x.to(BF16))
        assert_same(fxcast.cast([base[1:], base[:7]], FP16), [base[1:].half(), base[:7].half()])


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

    model, x = mlp(), own[0, :2048].view(32, 64)
    plain, compressed = (DistributedDataParallel(copy.deepcopy(model)) for _ in range(2))
    fd.compress(compressed, wire_min_bytes=0)
    for each in (plain, compressed):
        each(x).square().sum().backward()
    return [*errors, relative_error(*(each.module[0].weight.grad for each in (compressed, plain)))]


def test_collectives_and_ddp_on_cuda_tensors():
    for errors in run_ranks(2, _two_ranks_on_one_gpu):
        assert 0.01 < min(errors) <= max(errors) <= 0.045


def _one_rank_on_nccl():
    x = torch.randn(300_001, device="cuda")
    channel, codec = channel_for(dist.new_group(backend="nccl"), x.device), codec_for("e4m3")
    results = [x.clone(), x.clone(), torch.empty_like(x), torch.empty_like(x)]

    def job():
        agree(channel, {"wire": "e4m3"})
        Route(channel).all_reduce(codec, results[0], 1.0)
        algorithms.broadcast(channel, codec, results[1], 0)
        algorithms.all_gather(channel, codec, results[2], x)
        algorithms.reduce_scatter(channel, codec, results[3], x, 1.0)

    channel.submit(job, results).wait()
    return [relative_error(result, x) for result in results]


def test_the_algorithms_run_on_nccl():
    (errors,) = run_ranks(1, _one_rank_on_nccl)
    assert 0.01 < min(errors) <= max(errors) <= 0.04
