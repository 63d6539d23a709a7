import pytest
import torch
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn

from fxcast.codegen.products.hardware import H100, PLAIN_CPU
from tests.eager import amp
from tests.tracing import UNPACKED, Traced

pytestmark = pytest.mark.filterwarnings("ignore:fxcast. torch has no")

NEEDS_ROW_SCALES = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="the CPU's `_scaled_mm` has no row scales"
)


def traced(group, then=F.linear, rows=16, trains=False, **settings):
    def function(x, weight):
        return then(functional.all_gather_tensor(x, 0, group), weight)

    with amp(), torch.set_grad_enabled(trains):
        inputs = torch.ones(rows, 256), nn.Parameter(torch.ones(64, 256))
        return Traced(function, *inputs, **{"matmul": "e4m3", "matmul_min_size": 0, **settings})


def gathers(graph):
    return [
        line.split(" = ")[0].split(": ")[1] for line in graph.split("\n") if "= all_gather" in line
    ]


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({}, 1),
        ({"trains": True}, 1),
        ({"wire": "e4m3"}, 1),
        pytest.param({"cpu": H100}, 1, marks=NEEDS_ROW_SCALES),
        ({"scaling": "block"}, 2),
        ({"matmul": "int8", "scaling": "block"}, 2),
        ({"then": lambda x, w: (F.linear(x, w), F.linear(x.view(2, 16, 256), w * 2))}, 1),
    ],
)
def test_codes_and_scales_are_gathered(group, settings, scales):
    graph = traced(group, **settings).stage("collectives").graph
    assert gathers(graph) == ["uint8[32, 256]", f"int32[32, {scales}]"]


def test_any_number_of_rows(group):
    graph = traced(group, rows=12, dynamic=True, cpu=PLAIN_CPU).stage("collectives").graph
    assert [one.partition("[")[0] for one in gathers(graph)] == ["uint8", "int32"]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"then": lambda x, w: (F.linear(x, w), x.sum())}, "something else reads it"),
        ({"matmul": "int8", "cpu": UNPACKED}, "depend on the weight"),
        ({"matmul": "int8", "scaling": "block", "trains": True}, "a gradient that sums across"),
        ({"scaling": "tensor"}, "scales that span its rows"),
        ({"then": lambda x, w: F.linear(x.view(-1, 128), w[:, :128])}, "not whole"),
        ({"same_graphs": False}, "a peer's graph may read it in another way"),
        pytest.param({"cpu": H100, "rows": 5}, "pads the number of rows", marks=NEEDS_ROW_SCALES),
    ],
)
def test_what_needs_more_than_the_rows_codes_is_gathered_as_it_is(group, settings, why):
    stage = traced(group, **settings).stage("scaled")
    assert len(gathers(stage.graph)) == 1
    assert why in next(one.why for one in stage.decisions if one.what == "not gathered in 8 bits")
