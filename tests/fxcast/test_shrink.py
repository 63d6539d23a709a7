"""`fxcast.shrink`: a model that holds only codes behaves as one that holds their values."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import fxcast
from fxcast.passes.weights.shrunk import ShrunkWeight
from tests.eager import BF16, FP16, FP32, amp, assert_same, fxcast_compile, relative_error
from tests.gpu.fixtures import on_gpus
from tests.ranks import run_ranks

INT8_ROWS = 0.015
"""On the CPU, a product by 4-bit codes takes its rows to int8."""


class LanguageModel(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed, self.norm = nn.Embedding(100, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 96), Conv1D(width, 96)
        self.lm_head = nn.Linear(width, 100, bias=False)
        self.lm_head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        return self.lm_head((x + self.down(F.gelu(self.up(self.norm(x)))))[:, -2:])


def formats(model):
    return {
        name: one.coded.codes.dtype
        for name, one in model.named_parameters()
        if isinstance(one, ShrunkWeight)
    }


def with_values(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(getattr(module, "weight", None), ShrunkWeight):
            module.weight = nn.Parameter(module.weight.dequantize().clone())
    return twin


IDS = torch.arange(15).view(3, 5) * 7


@pytest.mark.parametrize(("format", "error"), [("int4", 0.09), ("int8", 0.008), ("e4m3", 0.03)])
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.quick(dtype=[FP32])
def test_a_model_keeps_its_names_and_gives_the_results_of_its_codes(format, error, dtype):
    model = LanguageModel().to(dtype)
    original, master = copy.deepcopy(model), weakref.ref(model.up.weight.untyped_storage())
    fxcast.shrink(model, format)
    gc.collect()
    assert master() is None
    assert list(model.state_dict()) == list(original.state_dict())
    assert model.lm_head.weight is model.embed.weight
    assert formats(model)["embed.weight"] == torch.int8
    for name in ("up", "down"):
        got, want = (getattr(one, name).weight for one in (model, original))
        assert error / 3 < relative_error(got.dequantize(), want) < error
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for region in (amp(enabled=False), amp()):
            with mode(), region:
                assert_same(model(IDS), with_values(model)(IDS), INT8_ROWS)


def test_products_read_the_codes_and_never_the_values(monkeypatch):
    fxcast.shrink(model := LanguageModel(), "int4")
    monkeypatch.delattr(ShrunkWeight, "dequantize")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), amp():
            assert model(IDS).shape == (3, 2, 100)


@pytest.mark.parametrize("backend", ["fxcast", "aot_eager"])
def test_it_compiles_to_one_graph_and_gradients_reach_the_other_parameters(backend):
    fxcast.shrink(model := LanguageModel(), "int4")
    compiled, twin = torch.compile(model, backend=backend, fullgraph=True), with_values(model)
    with amp():
        got, want = compiled(IDS), twin(IDS)
    for one in (got, want):
        one.float().square().sum().backward()
    assert_same([got, model.norm.weight.grad], [want, twin.norm.weight.grad], INT8_ROWS)


@on_gpus("format", [("H100", "int4"), ("A100", "int8"), ("L4", "e4m3")], quick=[("H100", "int4")])
def test_it_moves_to_a_gpu_and_back(gpu, format):
    fxcast.shrink(model := LanguageModel(), format)
    with torch.no_grad():
        before, want = model(IDS), with_values(model)(IDS)
        with amp(device="cuda"):
            for call in (model.cuda(), fxcast_compile(model, fullgraph=True)):
                assert_same(call(IDS.cuda()).float().cpu(), want, 0.01)
        assert_same(model.cpu()(IDS), before)


WRITES = {
    "in place": lambda w: w.mul_(2),
    "through data": lambda w: w.data.add_(1),
    "a row": lambda w: w.__setitem__(3, 0),
    "a view of a view": lambda w: w[2:].T[0].zero_(),
    "a copy": lambda w: w.copy_(torch.ones(w.shape)),
    "new data": lambda w: setattr(w, "data", torch.ones(w.shape)),
    "data of another shape": lambda w: setattr(w, "data", torch.ones(9, 64)),
    "out": lambda w: torch.ones(w.shape, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "an initializer": nn.init.normal_,
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_refused(name, mode):
    fxcast.shrink(layer := nn.Linear(64, 8), "int4")
    before = layer.weight.dequantize()
    with mode(), pytest.raises(RuntimeError, match="would write to a shrunk weight"):
        WRITES[name](layer.weight)
    assert torch.equal(layer.weight.dequantize(), before)


def test_other_ops_read_the_values():
    fxcast.shrink(layer := nn.Linear(64, 8), "int8")
    weight, values = layer.weight, layer.weight.dequantize()
    reads = torch.sum, lambda w: w[1:3] * 2, lambda w: torch.cat(w.chunk(2), 1), lambda w: w @ w.T
    for read in reads:
        assert_same(read(weight), read(values))


def test_a_state_dict_is_stored_and_loaded_as_codes():
    model, other, file = LanguageModel(), LanguageModel(), io.BytesIO()
    for one in (model, other):
        fxcast.shrink(one, "int4")
    torch.save(model.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file))
    assert_same(other(IDS), model(IDS))
    assert formats(other.to(BF16)) == formats(model)


def test_codes_are_taken_through_any_alias_and_equal_values_change_nothing():
    layer, other = nn.Linear(64, 8), nn.Linear(64, 8)
    for one in (layer, other):
        fxcast.shrink(one, "int4")
    layer.state_dict()["weight"].copy_(other.weight)
    layer.weight.data = other.weight.dequantize()
    assert torch.equal(layer.share_memory().weight.dequantize(), other.weight.dequantize())
    assert layer.weight.coded.codes.is_shared()


def _under_ddp(folder):
    fxcast.shrink(model := LanguageModel(), "int4")
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(IDS + torch.distributed.get_rank()).sum().backward()
    fxcast.save(wrapped, folder := folder / str(torch.distributed.get_rank()))
    fxcast.load(bare := LanguageModel(), folder)
    assert_same(bare(IDS), model(IDS))
    return model.norm.weight.grad


def test_ddp_trains_the_other_parameters_and_is_saved_without_its_wrapper(tmp_path):
    assert_same(*run_ranks(2, _under_ddp, tmp_path))


def test_calibration_takes_an_encoders_nested_rows():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    is_padding = torch.arange(5) >= torch.tensor([[3], [5]])
    batch = {"src": torch.randn(2, 5, 32), "src_key_padding_mask": is_padding}
    fxcast.shrink(model := nn.TransformerEncoder(layer, 1), "int8", [batch])
    assert len(formats(model)) == 3


def test_a_lookup_beyond_the_table_raises():
    fxcast.shrink(model := LanguageModel(), "int4")
    for index in (-1, 100):
        with pytest.raises(IndexError):
            model.embed(torch.tensor([index]))


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_calibration_compensates_the_errors_of_inputs_that_go_together(format):
    mixing = torch.randn(16, 128)
    batches = [torch.randn(200, 16) @ mixing + torch.randn(200, 128) * 0.3 for _ in range(3)]
    batches[0][5] = torch.nan
    model = nn.Sequential(nn.Linear(128, 64), nn.Dropout(0.5), nn.Linear(64, 64))
    plain, calibrated, held_out = copy.deepcopy(model), copy.deepcopy(model), batches.pop()
    fxcast.shrink(plain, format)
    fxcast.shrink(calibrated, format, iter([batches[0], (batches[1],), {"input": batches[1]}]))
    assert calibrated[1].training
    want = model.eval()(held_out)
    before, after = (
        relative_error(with_values(one).eval()(held_out), want) for one in (plain, calibrated)
    )
    assert after < 0.5 * before


def test_a_plan_routers_and_ragged_layers():
    names = "a", "b", "c", "router", "lora_A"
    model = nn.ModuleDict({name: nn.Linear(64, 8) for name in names} | {"odd": nn.Linear(40, 8)})
    fxcast.shrink(model, "int4", precision={"b": "bf16", "c": "fp8"})
    assert formats(model) == {
        "a.weight": torch.int32,
        "c.weight": torch.float8_e4m3fn,
        "odd.weight": torch.int8,
    }


def test_a_heads_common_part_and_its_padding_cost_no_accuracy():
    model = nn.ModuleDict({"lm_head": nn.Linear(64, 500, bias=False)})
    with torch.no_grad():
        model.lm_head.weight += torch.randn(64) * 3
        model.lm_head.weight[-2:] = torch.tensor([[1e30], [torch.nan]])
        want = model.lm_head(x := torch.randn(8, 64))[:, :-2].log_softmax(-1)
    fxcast.shrink(model, "int4")
    assert (model.lm_head(x)[:, :-2].log_softmax(-1) - want).abs().max() < 0.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["int3"], "not a valid format"),
        (["int4", []], "has no batch"),
        (["int4", torch.ones(2, 64)], "list of batches"),
        (["int4", [torch.ones(2, 3)]], "cannot be multiplied"),
        (["int4", None, {"*": "mxfp8"}], "no weight is held in mxfp8"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(arguments, message):
    model = nn.Sequential(nn.Linear(64, 64))
    with pytest.raises(Exception, match=message):
        fxcast.shrink(model, *arguments)
    assert not formats(model)
    assert not model[0]._forward_pre_hooks
