import safetensors.torch
import torch
import transformers

import fxcast
from fxcast.frameworks.transformers import attach
from tests.fxcast.frameworks import task
from tests.ranks import run_ranks


def train(folder, resume=None, **fxcast_settings):
    torch.compiler.reset()
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=task.BATCH,
        gradient_accumulation_steps=2,
        max_steps=6,
        save_steps=3,
        optim="sgd",
        learning_rate=0.1,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(task.Network(), arguments, train_dataset=task.samples())
    attachment = attach(trainer, **fxcast_settings) if fxcast_settings else None
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.wait_for_everyone()
    return task.movement(trainer.model), attachment and attachment.handle


def every_run(folder):
    moved, fp8 = [train(folder / "plain")[0]], {"wire": "e4m3", **task.EVERYTHING}
    with fxcast.explaining() as report:
        moved.append(train(folder / "compiled", wire=None)[0])
    compressed, handle = train(folder / "fp8", **fp8)
    resumed, _ = train(folder / "elsewhere", str(folder / "fp8/checkpoint-3"), **fp8)
    dtypes = {op["forward"] for op in report.to_dict()["ops"] if op["call"] == "linear"}
    return [*moved, compressed], handle.stats(), dtypes, resumed


def test_training_follows_the_plain_trainer_and_resumes(tmp_path):
    for moved, stats, dtypes, resumed in run_ranks(2, every_run, tmp_path):
        task.assert_trains_alike(*moved)
        assert stats["per_rank"]["compressed_calls"] == 6
        assert dtypes == {"bf16"}
        assert torch.equal(resumed, moved[-1])
    saved = safetensors.torch.load_file(tmp_path / "fp8/checkpoint-6/model.safetensors")
    assert saved.keys() == task.Network().state_dict().keys()
