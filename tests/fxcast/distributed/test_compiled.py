"""Collectives inside compiled graphs, on real ranks."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import Replicate

import fxcast
import fxcast.distributed as fd
from fxcast.codegen.codec import CHUNK
from fxcast.debug.record.summary import summarize
from tests.eager import (
    ONE_BF16_ROUNDING,
    amp,
    assert_same,
    fxcast_compile,
    outputs_and_gradients,
    relative_error,
)
from tests.ranks import on_both_engines, run_ranks
from tests.tracing import Traced

FP8 = {"wire": "e4m3", "wire_min_bytes": 0}


def gather_columns(x):
    """Spelled out, since Dynamo in torch 2.11 cannot trace a gather along another dimension."""
    rows = functional.all_gather_tensor(x, 0, dist.group.WORLD)
    return torch.cat(rows.chunk(dist.get_world_size()), 1)


def every_collective(x):
    group, ranks, rank = dist.group.WORLD, dist.get_world_size(), dist.get_rank()
    uneven = functional.all_to_all_single(
        x[: ranks * (rank + 1) - rank],
        _splits(ranks, rank, False),
        _splits(ranks, rank, True),
        group,
    )
    return (
        functional.all_reduce(x, "sum", group),
        gather_columns(x).half(),
        functional.broadcast(x, 1, group),
        *functional.all_reduce_coalesced([x * 2, x[1]], "sum", group),
        *functional.all_gather_into_tensor_coalesced([x, x[1]], group),
        functional.reduce_scatter_tensor(x, "sum", 0, group),
        *functional.reduce_scatter_tensor_coalesced([x, x * 3], "sum", [0, 0], group),
        uneven,
    )


def _splits(ranks, rank, sending):
    """Rank r sends r + 1 rows to each peer, and one to itself."""
    return [1 if peer == rank else (rank if sending else peer) + 1 for peer in range(ranks)]


def own_input(rows):
    return torch.randn(rows, 200, generator=torch.Generator().manual_seed(dist.get_rank()))


def _run_every_collective():
    compiled, errors = fxcast_compile(every_collective, fullgraph=True, dynamic=True, **FP8), []
    with fxcast.explaining() as report:
        for rows in (12, 24):
            got, want = compiled(own_input(rows)), every_collective(own_input(rows))
            errors += [
                relative_error(ours, theirs + 0) for ours, theirs in zip(got, want, strict=True)
            ]
    return errors, got[:7], len(report.graphs)


def test_every_collective_is_compressed_at_any_size():
    results = run_ranks(3, _run_every_collective)
    for errors, replicated, graphs in results:
        assert 0.01 < min(errors) <= max(errors) <= 0.045
        assert_same(replicated, results[0][1])
        assert graphs == 1


def _exact_rewrites():
    def exact(x):
        gathered = gather_columns(x)
        return gathered.to(torch.float8_e5m2), functional.broadcast(
            x.half().float(), 1, dist.group.WORLD
        )

    x = own_input(4) * 1e4
    with fxcast.explaining() as report:
        assert_same(
            fxcast_compile(exact, fullgraph=True, same_graphs=True)(x),
            [y.clone() for y in exact(x)],
        )
    return [one.what for one in report.decisions() if "wire" in one.why or "fp8" in one.why]


def test_moved_casts_change_no_bit_and_fp8_passes_gloo():
    assert run_ranks(2, _exact_rewrites) == [["moved", "moved", "sent as bytes"]] * 2


def _compile_differently():
    def reduce(x):
        return functional.all_reduce(x, "sum", dist.group.WORLD)

    with pytest.raises(Exception, match="wire is 'bf16' on rank 0 but 'e4m3' on rank 1"):
        fxcast_compile(reduce, wire="e4m3" if dist.get_rank() else "bf16")(torch.ones(9))
    # A rank without a wire waits for nobody, so only its peer is told.
    if dist.get_rank():
        with pytest.raises(Exception, match="wire is None on rank 0 but 'e4m3' on rank 1"):
            fxcast_compile(reduce, wire="e4m3")(torch.ones(9))
    assert (reduce if dist.get_rank() else fxcast_compile(reduce))(torch.ones(9)).sum() == 18

    def eager_api(x):
        y = x * 2
        fd.all_reduce(y, **FP8)
        return y + 1

    return fxcast_compile(eager_api)(torch.ones(3)).tolist()


def test_ranks_that_compile_differently_are_told_and_the_eager_api_is_left_alone():
    assert run_ranks(2, _compile_differently) == [[5, 5, 5]] * 2


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (one(x).unflatten(-1, (-1, 16)).transpose(1, 2) for one in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


def _tensor_parallel(sequence_parallel):
    between = Shard(1) if sequence_parallel else Replicate()
    plan = {f"attention.{name}": ColwiseParallel() for name in "qkv"} | {
        "attention": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
        "attention.out": RowwiseParallel(output_layouts=between),
        "up": ColwiseParallel(input_layouts=between),
        "down": RowwiseParallel(output_layouts=between),
    }
    if sequence_parallel:
        plan |= {"norm1": SequenceParallel(), "norm2": SequenceParallel()}
    block = parallelize_module(Block(), init_device_mesh("cpu", (2,)), plan)
    x = torch.randn(2, 16, 64)
    x = (x.chunk(2, 1)[dist.get_rank()] if sequence_parallel else x).requires_grad_()

    def results(call):
        found = outputs_and_gradients(call, [x], amp, list(block.parameters()))
        return copy.deepcopy(
            [(y.full_tensor() if isinstance(y, DTensor) else y).detach() + 0 for y in found]
        )

    want = results(block)
    with fxcast.explaining() as exact:
        assert_same(
            results(fxcast_compile(block, fullgraph=True, same_graphs=True)),
            want,
            2 * ONE_BF16_ROUNDING,
        )
    with fxcast.explaining() as lossy:
        got = results(fxcast_compile(block, fullgraph=True, **FP8))
    assert_same(got, want, 0.08)
    assert relative_error(got[1], want[1]) > 0.002
    narrowed = sum("narrower wire" in one.why for one in exact.decisions())
    return narrowed, [one.what for one in lossy.decisions() if "compressed" in one.what]


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.quick(sequence_parallel=[True])
@on_both_engines
def test_a_tensor_parallel_transformer_block(sequence_parallel, interpreted):
    results = run_ranks(2, _tensor_parallel, sequence_parallel, interpreted=interpreted)
    for narrowed, verdicts in results:
        assert narrowed >= 2 * sequence_parallel
        assert set(verdicts) == {"compressed"}
        assert len(verdicts) >= (8 if sequence_parallel else 4)


def _in_chunks():
    def collectives(x):
        return [y.float() for y in every_collective(x.bfloat16())[:-1]]

    def run():
        traced = Traced(collectives, own_input(12), dynamic=True, **FP8)
        return traced.result, traced.stage("collectives").graph.count("= encode(")

    whole, few = run()
    CHUNK["cpu"] = 1024
    chunked, many = run()
    assert_same(chunked, whole)
    return few, many


def test_chunks_change_no_bit():
    assert run_ranks(2, _in_chunks) == [(11, 31)] * 2


def _from_wire_to_product():
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
    }
    layers = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 256))
    mlp, x = parallelize_module(layers, init_device_mesh("cpu", (2,)), plan), own_input(32)
    x = x.repeat(1, 2)[:, :256].view(2, 16, 256).clone().requires_grad_()

    def run():
        torch.compiler.reset()
        compiled = fxcast_compile(
            mlp, fullgraph=True, matmul="e4m3", matmul_min_size=0, same_graphs=True
        )
        with fxcast.explaining() as report:
            found = outputs_and_gradients(compiled, [x], amp, list(mlp.parameters()))
        found = [(y.to_local() if isinstance(y, DTensor) else y).detach() + 0 for y in found]
        rows = summarize(report.graphs[0])["collectives"]
        (size,) = (
            one["bytes_after"]
            for one in rows
            if "gather" in one["collective"] and not one["backward"]
        )
        return found, size

    got, size = run()
    with mock.patch("fxcast.passes.matmul.scaled.gather_codes", return_value=[]):
        want, size_in_bf16 = run()
    assert_same(got, want)
    return size, size_in_bf16


@pytest.mark.long
def test_a_product_takes_the_codes_that_were_gathered():
    assert run_ranks(2, _from_wire_to_product) == [(32 * (256 + 4), 32 * 256 * 2)] * 2
