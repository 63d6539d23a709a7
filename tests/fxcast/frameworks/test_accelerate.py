import pytest
import safetensors.torch
import torch
from accelerate import Accelerator

import fxcast
from fxcast.frameworks.accelerate import compress, prepare
from tests.fxcast.frameworks import task
from tests.ranks import run_ranks


def train(compiles=False, wire=None, epochs=1, save=None, load=None):
    torch.compiler.reset()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    model = task.Network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    objects = model, optimizer, torch.utils.data.DataLoader(task.samples(), task.BATCH)
    model, optimizer, loader = (
        prepare(accelerator, *objects) if compiles else accelerator.prepare(*objects)
    )
    handle = wire and compress(accelerator, model, wire, **task.EVERYTHING)
    if load:
        accelerator.load_state(load)
    for _ in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    return task.movement(model), handle and handle.stats()


def every_run(folder):
    moved = [train(save=folder / "plain")[0]]
    with fxcast.explaining() as report:
        moved.append(train(compiles=True)[0])
    compressed, stats = train(True, "e4m3", save=folder / "fp8")
    resumed, unbroken = train(True, "e4m3", load=folder / "fp8"), train(True, "e4m3", epochs=2)
    with pytest.warns(UserWarning, match="no compression state"):
        train(True, "e4m3", epochs=0, load=folder / "plain")
    dtypes = {op["forward"] for op in report.to_dict()["ops"] if op["call"] == "linear"}
    return [*moved, compressed], stats, dtypes, resumed[0], unbroken[0]


def test_training_follows_plain_accelerate_and_resumes(tmp_path):
    for moved, stats, dtypes, resumed, unbroken in run_ranks(2, every_run, tmp_path):
        task.assert_trains_alike(*moved)
        assert stats["per_rank"]["compressed_calls"] == 4
        assert dtypes == {"bf16"}
        assert torch.equal(resumed, unbroken)
    saved = safetensors.torch.load_file(tmp_path / "fp8/model.safetensors")
    assert saved.keys() == task.Network().state_dict().keys()


def alone():
    torch.distributed.destroy_process_group()
    accelerator = Accelerator(cpu=True, dynamo_backend="eager")
    with pytest.raises(ValueError, match="leave dynamo_backend"):
        prepare(accelerator, task.Network())
    return compress(accelerator, task.Network()).stats()


def test_one_process_sends_nothing_and_a_second_compiler_is_refused():
    (stats,) = run_ranks(1, alone)
    assert (stats["world_size"], stats["per_rank"]["calls"]) == (1, 0)
