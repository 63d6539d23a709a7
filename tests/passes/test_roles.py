"""The vocabulary head is found in the whole model, whichever part of it a graph holds."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from fxcast.debug.record.graph_record import GraphRecord
from tests.eager import amp
from tests.ranks import run_ranks
from tests.tracing import UNPACKED, interpreting

WIDE = 11_008


class MLP(nn.Module):
    """Its projections are defined in this order, and each may end a graph."""

    def __init__(self, width, inner, order=("gate", "up", "down")):
        super().__init__()
        for name in order:
            self.add_module(
                name, nn.Linear(*((inner, width) if name == "down" else (width, inner)))
            )

    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        torch._dynamo.graph_break()
        return self.down(hidden)


class LanguageModel(nn.Module):
    def __init__(self, words, width, inner=24, positions=8, is_tied=False):
        super().__init__()
        self.embed, self.positions = nn.Embedding(words, width), nn.Embedding(positions, width)
        self.mlp, self.out = MLP(width, inner), nn.Linear(width, words)
        if is_tied:
            self.out.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.mlp(self.embed(ids) + self.positions(ids))
        return self.out(hidden)


def heads(model, x, trains=False, least_graphs=1):
    record = GraphRecord()
    backend = interpreting(record, matmul="int8", matmul_min_size=1 << 20, cpu=UNPACKED)
    with amp(), torch.set_grad_enabled(trains):
        torch.compile(model, backend=backend)(x)
    assert (
        sum((one.phase, one.name) == ("dynamo", "scaled") for one in record.stages) >= least_graphs
    )
    decisions = [one for stage in record.stages for one in stage.decisions]
    assert any("matmul_min_size" in one.why for one in decisions)
    return [one.module for one in decisions if "vocabulary head" in one.why]


@pytest.mark.parametrize(
    "sizes",
    [
        {"words": 256, "width": 512},
        {"words": 32, "width": 32},
        {"words": 32, "width": 32, "is_tied": True},
        {"words": 50, "width": 16, "positions": 16},
        {"words": 50, "width": 16, "inner": 50},
        {"words": WIDE, "width": 16, "inner": WIDE},
    ],
    ids=str,
)
def test_only_the_head_is_the_head(sizes):
    assert heads(LanguageModel(**sizes), torch.arange(7)) == ["out"]


@pytest.mark.parametrize("order", [("gate", "up", "down"), ("gate", "down", "up")])
def test_a_wide_projection_that_ends_a_graph_is_no_head(order):
    assert heads(MLP(16, WIDE, order), torch.randn(4, 16)) == []


def test_a_wide_last_layer_is_a_head_without_an_embedding():
    assert heads(nn.Sequential(nn.Linear(8, 16), nn.Linear(16, WIDE)), torch.randn(4, 8)) == ["1"]


class Bytes(nn.Module):
    """Its MLP is as wide as its vocabulary, and its head is defined first."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(64, 16), nn.Linear(16, 64)
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)
        self.kinds, self.classifier = nn.Embedding(2, 16), nn.Linear(16, 2)

    def forward(self, ids):
        guess = self.out(self.embed(ids) + self.kinds(ids % 2)).argmax(-1)
        hidden = self.down(self.up(self.embed(guess)))
        return self.out(hidden), self.classifier(hidden), F.linear(hidden, self.embed.weight[:60])


def test_each_use_of_a_head_is_found_and_a_classifier_is_none():
    assert heads(Bytes(), torch.arange(7)) == ["out", "out", ""]


def test_a_head_may_put_its_vocabulary_first():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 50))

    def forward(ids):
        return torch.einsum("td,vd->vt", model[1](model[0](ids)), model[2].weight)

    assert len(heads(forward, torch.arange(7))) == 1


def test_a_head_inside_a_checkpoint_is_found():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 50))

    def forward(ids):
        return checkpoint(model[2], model[1](model[0](ids)), use_reentrant=False)

    assert len(heads(forward, torch.arange(7), trains=True)) == 1


class Chain(nn.Sequential):
    def forward(self, x):  # inside DDP, Dynamo skips torch's own
        return super().forward(x)


def _heads_of_the_parts():
    layers = nn.Embedding(WIDE, 32), nn.Linear(32, WIDE), nn.Linear(WIDE, 32), nn.Linear(32, WIDE)
    model = DistributedDataParallel(Chain(*layers), bucket_cap_mb=1)
    return heads(model, torch.arange(4), trains=True, least_graphs=3)


def test_ddps_parts_of_a_graph_have_one_head():
    ((head,),) = run_ranks(1, _heads_of_the_parts)
    assert head.endswith("3")


def _written(scores):
    wider = torch.zeros(4, 9)
    wider[:, :4] = scores
    return wider


CHOICES = {
    "topk": lambda scores: scores.float().softmax(-1).topk(2).values,
    "codebook": lambda scores: torch.argmin(1 - 2 * scores, -1),
    "max": lambda scores: (scores + 1).max(-1)[1],
    "named indices": lambda scores: scores.min(-1).indices,
    "equal to the maximum": lambda scores: scores == scores.amax(-1, keepdim=True),
    "difference from the maximum": lambda scores: scores - scores.max(-1)[0].unsqueeze(-1) == 0,
    "written into a view": lambda scores: _written(scores).argmax(-1),
    "as a bias": lambda scores: torch.addmm(scores, torch.eye(4), torch.ones(4, 4)).argmax(-1),
    "after a graph break": lambda scores: (torch._dynamo.graph_break(), scores.argmax(-1)),
    "sorted in a checkpoint": lambda scores: checkpoint(
        lambda x: x.sort().values, scores, use_reentrant=False
    ),
}
SMOOTH = {
    "pooling": lambda scores: scores.max(0).values,
    "another product between": lambda scores: (scores @ scores.T).argmax(-1),
}


@pytest.mark.parametrize(
    "options", [{"matmul": "int8"}, {"weights": "e4m3"}, {"precision": (("*", "int8"),)}], ids=str
)
@pytest.mark.parametrize("name", [*CHOICES, *SMOOTH])
@pytest.mark.quick(name=["topk"])
@pytest.mark.quick(options=[{"matmul": "int8"}])
def test_a_product_that_decides_a_choice_stays_in_16_bits(name, options):
    class Router(nn.Sequential):
        def forward(self, x):
            return (CHOICES | SMOOTH)[name](super().forward(x))

    model, record = Router(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 4)), GraphRecord()
    backend = interpreting(record, **options, matmul_min_size=0, cpu=UNPACKED)
    with amp(), torch.no_grad():
        torch.compile(model, backend=backend)(torch.randn(4, 16))
    decisions = [one for stage in record.stages for one in stage.decisions]
    assert [one.module for one in decisions if one.schemes] == ["0"] + ["2"] * (name in SMOOTH)
    assert any("decides a top-k" in one.why for one in decisions) == (name in CHOICES)
