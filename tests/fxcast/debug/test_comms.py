import json

from tests.fxcast.debug.command import fxcast, line_of, under_torchrun

RANKS = """
import torch, torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
import fxcast.distributed as fd

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
for compressed in (False, True):
    for wrap in (DistributedDataParallel, lambda layer: fully_shard(layer, mesh=mesh)):
        model = wrap(torch.nn.Linear(256, 256, bias=False))
        if compressed:
            fd.compress(model, wire_min_bytes=0)
        model(torch.ones(2, 256)).sum().backward()

def reduce(x):
    narrow = functional.all_reduce(x.to(torch.float8_e5m2), "sum", dist.group.WORLD)  # narrow
    return narrow, functional.all_reduce(x, "sum", dist.group.WORLD)

options = {"wire": "e4m3", "wire_min_bytes": 0}
torch.compile(reduce, backend="fxcast", options=options)(torch.ones(1024))
dist.barrier()
dist.destroy_process_group()
"""


def test_collectives_of_ddp_fsdp_and_graphs_under_torchrun(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    data = json.loads(under_torchrun(tmp_path, "comms", "--json", "-o", "saved", script.name))

    def sent(row):
        return row["collective"], row["dtype_after"], *row["per_rank"].values()

    rows, whole = {(row["by"], *sent(row)) for row in data["run"]}, 256 * 256 * 4
    for by, collective in (("DDP", "all_reduce"), ("FSDP2", "reduce_scatter")):
        assert (by, collective, "fp32", whole, whole) in rows
        assert (by, collective, "e4m3", whole, whole * 132 // 512) in rows
    assert ("all_reduce", "e4m3", 4096, 1056) in map(sent, data["compiled"])
    assert all(
        row["global"]["bytes_after"] == 2 * row["per_rank"]["bytes_after"] for row in data["run"]
    )

    assert sorted(path.name for path in (tmp_path / "saved").iterdir()) == ["rank0", "rank1"]
    assert "fp32 -> e4m3  256 KiB -> 66 KiB" in fxcast(tmp_path, "comms", "saved/rank1").stdout
    assert f"{line_of(script, '# narrow')}: FX007" in fxcast(tmp_path, "lint", "saved").stdout
