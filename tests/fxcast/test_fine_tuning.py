"""LoRA on a shrunk base, 8-bit moments, and a Trainer that takes only the loss."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxcast
from bench.memory import peak_bytes
from fxcast import compat
from fxcast.frameworks.transformers import attach
from fxcast.passes.loss import blocks, loss
from fxcast.passes.weights.shrunk import ShrunkWeight
from tests.eager import BF16, FP16, FP32, amp, assert_same, fxcast_compile
from tests.fxcast.serving.models import VOCABULARY, tiny
from tests.gpu.fixtures import DEVICES
from tests.ranks import run_ranks


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(loss, "FEWEST_LOGITS", 0)
    monkeypatch.setattr(loss, "FEWEST_CLASSES", 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.quick(dtype=[BF16])
def test_backward_multiplies_by_the_values_of_the_codes(device, dtype):
    for format, name, depth in [("int4", "a", 96), ("int8", "lm_head", 70), ("e4m3", "a", 70)]:
        model = nn.ModuleDict({name: nn.Linear(depth, 45, dtype=dtype)})
        fxcast.shrink(model, format)
        values = model[name].weight.dequantize()
        layer = model.to(device)[name]
        x = torch.zeros(45, depth, dtype=dtype, device=device, requires_grad=True)
        layer(x).backward(torch.eye(45, dtype=dtype).to(device))
        assert_same(x.grad.cpu(), values, 1e-7)


def test_no_wide_weight_outlives_its_product():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
    fxcast.shrink(model, "int4")
    compiled, x = fxcast_compile(model), torch.randn(16, 512, requires_grad=True)

    def step():
        compiled(x).sum().backward()

    step()
    assert peak_bytes(step, "cpu") < 1.5 * 512 * 512 * 4


def with_adapters(checkpoints=False):
    torch.manual_seed(0)
    model = tiny()
    del model.model.layers[1:]
    fxcast.shrink(model, "int4")
    if checkpoints:
        model.gradient_checkpointing_enable()
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def gradients(call, model, ids):
    model.zero_grad()
    with amp(device=ids.device.type), compat.allowing_effects_in_checkpoints():
        result = call(input_ids=ids, labels=ids, use_cache=False)
    result.loss.backward()
    trained = [one.grad.flatten() for one in model.parameters() if one.requires_grad]
    return result.loss, result.logits, torch.cat(trained)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.quick(device=["cpu"], checkpoints=[False])
def test_lora_on_a_shrunk_base_gets_eagers_gradients(any_size, checkpoints, device):
    model, ids = with_adapters(checkpoints).to(device), torch.randint(VOCABULARY, (4, 64))
    options = {"matmul": "int8", "activations": "int8"}
    compiled, ids = fxcast_compile(model, **options), ids.to(device)
    with fxcast.explaining() as report:
        got = gradients(compiled, model, ids)
    assert "loss fused with its head" in [one.what for one in report.decisions()]
    assert_same(got, gradients(model, model, ids), 0.05)


def _under_ddp():
    loss.FEWEST_LOGITS = loss.FEWEST_CLASSES = 0
    model, ids = with_adapters(), torch.randint(VOCABULARY, (2, 2, 16))
    alone = copy.deepcopy(model)
    compiled = fxcast_compile(DistributedDataParallel(model))
    got = gradients(compiled, model, ids[torch.distributed.get_rank()])[2]
    assert_same(got, gradients(alone, alone, ids.flatten(0, 1))[2], 0.05)


@pytest.mark.long
def test_lora_on_a_shrunk_base_trains_under_ddp():
    run_ranks(2, _under_ddp)


def test_an_adapter_is_saved_in_pefts_format_and_opens_on_a_loaded_base(tmp_path):
    model, ids = with_adapters().eval(), torch.randint(VOCABULARY, (1, 8))
    model.save_pretrained(tmp_path / "adapter")
    want = model(ids).logits
    fxcast.save(base := model.unload(), tmp_path / "base")
    with torch.device("meta"):
        again = type(base)(base.config)
    del again.model.layers[1:]
    fxcast.load(again, tmp_path / "base")
    again = peft.PeftModel.from_pretrained(again, tmp_path / "adapter")
    assert isinstance(again.lm_head.weight, ShrunkWeight)
    assert torch.equal(again(ids).logits, want)


@pytest.mark.long
def test_torchaos_moments_follow_adamw_and_their_writes_are_seen():
    from torchao.optim import AdamW8bit

    x, y, first = torch.randn(256, 128), torch.randn(256, 128), nn.Linear(128, 128, bias=False)
    options = {"matmul": "int8", "activations": "int8", "matmul_min_size": 0}

    def losses(kind, compiles):
        model = copy.deepcopy(first)
        optimizer = kind(model.parameters(), 1e-2)
        call = fxcast_compile(model, **options) if compiles else model
        for _ in range(8):
            for half in (slice(128), slice(128, None)):  # so that the weight's codes are kept
                with amp():
                    error = (call(x[half]) - y[half]).square().mean()
                error.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield error.detach()

    want = list(losses(torch.optim.AdamW, False))
    assert want[-1] < 0.7 * want[0]
    assert_same(list(losses(AdamW8bit, True)), want, 0.01)


class Reading(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        total = (result := model(**inputs)).loss + result.logits.mean()
        return (total, result) if return_outputs else total


def _trained(kind, folder):
    loss.FEWEST_LOGITS = loss.FEWEST_CLASSES = 0
    made, spans = [], blocks._empty_products
    blocks._empty_products = lambda *args: made.append(1) or spans(*args)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        bf16=True,
        max_steps=2,
        save_strategy="no",
        gradient_checkpointing=True,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (16, 8))]
    results = []
    for attaches in (False, True):
        trainer = kind(with_adapters(checkpoints=True), arguments, train_dataset=rows)
        if attaches:
            attach(trainer, options={"precision": {"*.model.norm": "fp32"}})
        results.append(torch.tensor(trainer.train().training_loss))
    with torch.compiler.set_stance("force_eager"):
        return results, len(made), trainer.predict(rows[:8]).predictions.shape


@pytest.mark.parametrize("kind", [transformers.Trainer, Reading])
@pytest.mark.quick(kind=[transformers.Trainer])
def test_a_trainer_makes_logits_only_if_they_may_be_read(kind, tmp_path):
    (((want, got), count, shape),) = run_ranks(1, _trained, kind, tmp_path)
    assert_same(got, want, 1e-3)
    assert count == (2 if kind is Reading else 0)
    assert shape == (8, 8, VOCABULARY)
