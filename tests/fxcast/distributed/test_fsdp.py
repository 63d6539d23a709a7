import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import fxcast.distributed as fd
from tests.eager import BF16, relative_error
from tests.ranks import run_ranks


def sharded(mesh_shape=None, compiled=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(61, 61), nn.Tanh()) for _ in range(2)))
    names = ("replicas", "shards") if mesh_shape else None
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),), mesh_dim_names=names)
    for block in model:
        if compiled:
            block.compile(backend="fxcast")
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def step(model, number=0):
    """The output, and the whole gradient."""
    generator = torch.Generator().manual_seed(100 * number + dist.get_rank())
    model.zero_grad()
    y = model(torch.randn(8, 61, generator=generator))
    y.float().square().mean().backward()
    return y, torch.cat([one.grad.full_tensor().flatten() for one in model.parameters()])


def _complex_gradients():
    """Under HSDP, whose all-reduce sees them as pairs of reals."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    x = torch.randn(3, 40, 2, generator=torch.Generator().manual_seed(dist.get_rank()))
    gradients = []
    for wire in (None, "e4m3"):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(40, 40, dtype=torch.cfloat), mesh=mesh)
        if wire:
            fd.compress(model, wire, error_feedback=True, all_gather=True, wire_min_bytes=0)
        model(torch.view_as_complex(x)).abs().sum().backward()
        gradients.append(torch.view_as_real(model.weight.grad.full_tensor()))
    assert relative_error(gradients[1], gradients[0]) <= 0.04


def _compare(sharding, compression):
    plain, model = sharded(**sharding), sharded(**sharding)
    handle = fd.compress(model, wire="e4m3", wire_min_bytes=0, **compression)
    want = step(plain)
    steps = [step(model) for _ in range(30)]
    mean = sum(gradient for _, gradient in steps) / len(steps)
    errors = [*map(relative_error, steps[0], want), relative_error(mean, want[1])]
    return errors, steps[0][1], handle.stats()["per_rank"]


@pytest.mark.parametrize(
    ("ranks", "sharding"),
    [(2, {"compiled": True}), (3, {"mp_policy": MixedPrecisionPolicy(param_dtype=BF16)})],
)
def test_gradients_are_compressed_and_weights_are_not(ranks, sharding):
    for (forward, gradient, _), _, stats in run_ranks(ranks, _compare, sharding, {}):
        assert forward == 0
        assert 0.01 < gradient <= 0.04
        assert stats["compressed_calls"] == 2 * 30
        assert list(stats["skipped"]) == ["all_gather=True is not set"]


def test_the_all_gather_has_its_own_switch():
    for (forward, gradient, _), _, stats in run_ranks(2, _compare, {}, {"all_gather": True}):
        assert 0.01 < forward <= 0.05
        assert gradient <= 0.1
        assert stats["skipped"] == {}
        assert stats["bytes_after"] < 0.28 * stats["bytes_before"]


def _hsdp():
    _complex_gradients()
    return _compare({"mesh_shape": (2, 2)}, {"error_feedback": True})


def test_hsdp_compresses_its_all_reduce_and_feedback_removes_the_bias():
    results = run_ranks(4, _hsdp)
    for (_, error, error_of_mean), gradient, stats in results:
        assert error_of_mean <= 0.005 < error <= 0.05
        assert stats["compressed_calls"] == 2 * 2 * 30
        assert torch.equal(gradient, results[0][1])


def _resume(folder):
    def train(model, numbers):
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for number in numbers:
            gradient = step(model, number)[1]
            optimizer.step()
        return gradient

    model, resumed = sharded(), sharded()
    handle, fresh = (
        fd.compress(one, error_feedback=True, wire_min_bytes=0) for one in (model, resumed)
    )
    train(model, range(2))
    dcp.save({"compression": handle}, checkpoint_id=folder)
    resumed.load_state_dict(copy.deepcopy(model.state_dict()))
    dcp.load({"compression": fresh}, checkpoint_id=folder)
    return torch.equal(train(model, range(2, 4)), train(resumed, range(2, 4)))


def test_a_resumed_run_matches_bit_for_bit(tmp_path):
    assert run_ranks(2, _resume, tmp_path) == [True, True]


def _overflow_on_one_rank():
    model = sharded()
    fd.compress(model, wire_min_bytes=0)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu", 64)
    x = torch.ones(2, 61)
    scaler.scale(model(x)[0, 0] * (torch.inf if dist.get_rank() else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


def test_grad_scaler_skips_a_step_on_every_rank():
    assert run_ranks(2, _overflow_on_one_rank) == [32, 32]


def _divided():
    plain, model = sharded(), sharded()
    handle = fd.compress(model, wire_min_bytes=0)
    for block in model:
        block.set_gradient_divide_factor(16.0)
    assert relative_error(step(model)[1], step(plain)[1] * 2 / 16) <= 0.04
    assert handle.stats()["per_rank"]["compressed_calls"] == 2


def _sharded_as_a_list():
    model = nn.Sequential(nn.Linear(61, 61), nn.Linear(61, 61))
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(list(model), mesh=mesh)
    handle = fd.compress(fully_shard(model, mesh=mesh), error_feedback=True, wire_min_bytes=0)
    step(model)
    assert list(handle.residuals) == ["1/scattered"]
    assert handle.residuals["1/scattered"].any()
    older = handle.state_dict()
    older[handle.key]["0/scattered"] = torch.zeros_like(handle.residuals["1/scattered"])
    handle.load_state_dict(older)


def _with_a_mesh_for_each_parameter():
    from torch.distributed.fsdp._fully_shard import _fsdp_common as common

    if not hasattr(common, "ShardPlacementResult"):  # it came with torch 2.12
        return
    meshes = [init_device_mesh("cpu", (2,)), DeviceMesh.from_group(dist.new_group(), "cpu")]
    infos = [common.FSDPMeshInfo(mesh, shard_mesh_dim=0) for mesh in meshes]

    def placed(parameter):
        return common.ShardPlacementResult(Shard(0), infos[parameter.dim() - 1])

    plain, model = (sharded(shard_placement_fn=placed) for _ in range(2))
    handle = fd.compress(model, error_feedback=True, wire_min_bytes=0)
    assert 0.01 < relative_error(step(model)[1], step(plain)[1]) <= 0.04
    assert len(handle.residuals) == handle.stats()["per_rank"]["compressed_calls"] == 4


def _other_settings():
    _divided()
    _sharded_as_a_list()
    _with_a_mesh_for_each_parameter()
    first = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    with pytest.raises(TypeError, match="set fsdp_version to 2"):
        fd.compress(first)
    return True


def test_a_divide_factor_a_list_of_modules_and_several_meshes():
    assert run_ranks(2, _other_settings) == [True, True]
