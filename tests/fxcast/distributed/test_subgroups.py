"""Checkpoints of models that only some of the ranks hold. The checks share one launch."""

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import fxcast.distributed as fd
from fxcast.frameworks import state_file
from tests.ranks import run_ranks


def trained(model):
    """The handle after a step, with feedback that differs between all ranks."""
    handle = fd.compress(model, error_feedback=True, wire_min_bytes=0)
    x = torch.randn(4, 30, generator=torch.Generator().manual_seed(dist.get_rank()))
    model(x).square().sum().backward()
    return handle


def assert_restores(handle, load):
    want = handle.state_dict()[handle.key]
    assert any(map(torch.any, want.values()))
    for residual in handle.residuals.values():
        residual.zero_()
    load()
    torch.testing.assert_close(handle.residuals, want, rtol=0, atol=0)


def assert_gathers(handle, members, group):
    gathered = [handle.gather_state_dict()]
    keys = {key for key in gathered[0] if key.startswith("rank")}
    assert keys == {f"rank {rank} of 4" for rank in members if dist.get_rank() == members[0]}
    dist.broadcast_object_list(gathered, members[0], group)
    assert_restores(handle, lambda: handle.load_state_dict(gathered[0]))


def check_two_groups_share_a_checkpoint(handle, folder):
    dcp.save({"fxcast": handle}, checkpoint_id=folder / "dcp")
    assert_restores(handle, lambda: dcp.load({"fxcast": handle}, checkpoint_id=folder / "dcp"))
    state_file.save(handle, folder)
    dist.barrier()
    assert len(list(folder.glob("*.safetensors"))) == 4
    assert_restores(handle, lambda: state_file.load(handle, folder))


def check_a_state_named_by_the_rank_in_its_group_loads(handle, group, folder):
    key, residuals = f"rank {group.rank()} of 2", handle.state_dict()[handle.key]
    state = {"version": 1, "world_size": 2, key: residuals}
    assert_restores(handle, lambda: handle.load_state_dict(state))
    folder.mkdir()
    path = folder / f"fxcast-rank{group.rank()}-of-2.safetensors"
    safetensors.torch.save_file(residuals, path, {"format": "pt", "fxcast version": "1"})
    assert_restores(handle, lambda: state_file.load(handle, folder))


def _run_checks(folder):
    rank, pairs = dist.get_rank(), [[0, 2], [1, 3]]
    members, (group, _) = pairs[rank % 2], dist.new_subgroups_by_enumeration(pairs)
    handle = trained(DDP(nn.Linear(30, 30), process_group=group))
    assert (handle.stats()["rank"], handle.stats()["world_size"]) == (rank // 2, 2)
    check_two_groups_share_a_checkpoint(handle, folder)
    check_a_state_named_by_the_rank_in_its_group_loads(handle, group, folder / str(rank))
    assert_gathers(handle, members, group)

    if rank % 2:  # the other ranks take no part
        handle = trained(fully_shard(nn.Linear(30, 30), mesh=DeviceMesh.from_group(group, "cpu")))
        assert_gathers(handle, members, group)

    # The stages of a pipeline are one model, though their shapes differ.
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stages", "shards"))
    handle = trained(fully_shard(nn.Linear(30, 30 + 10 * (rank // 2)), mesh=mesh["shards"]))
    assert_gathers(handle, [0, 1, 2, 3], None)


def test_every_rank_of_a_subgroup_gets_its_own_state_back(tmp_path):
    run_ranks(4, _run_checks, tmp_path)
