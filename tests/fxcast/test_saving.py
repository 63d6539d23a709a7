"""`fxcast.save` and `fxcast.load`, also against transformers and compressed-tensors."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import fxcast
from fxcast.saving import folder
from tests.eager import assert_same
from tests.fxcast.test_shrink import IDS, LanguageModel, formats, with_values


def llama(**changes):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=100, **changes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture
def saved(tmp_path):
    fxcast.shrink(model := LanguageModel(), "int4")
    fxcast.save(model, tmp_path / "a folder")
    return tmp_path / "a folder"


@pytest.mark.parametrize("format", ["int4", "int8", "e4m3", None])
@pytest.mark.parametrize("make", [LanguageModel, llama])
def test_a_model_on_the_meta_device_gets_every_bit(make, format, tmp_path):
    model = make()
    if format:
        fxcast.shrink(model, format)
    fxcast.save(model, tmp_path)
    with torch.device("meta"):
        loaded = make()
    fxcast.load(loaded, str(tmp_path))
    assert formats(loaded) == formats(model)
    assert_same(loaded(IDS)[0], model(IDS)[0])


@pytest.mark.parametrize(
    ("format", "precision", "is_tied"),
    [("int4", None, True), ("int8", None, False), ("e4m3", {"*.mlp": "int4"}, True)],
)
def test_stock_transformers_opens_the_folder(format, precision, is_tied, tmp_path):
    fxcast.shrink(model := llama(tie_word_embeddings=is_tied), format, precision=precision)
    fxcast.save(model, tmp_path)
    stock, about = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(about.values())
    assert_same(stock(IDS).logits, with_values(model)(IDS).logits, 1e-5)
    body = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same(body(IDS)[0], with_values(model).model(IDS)[0], 1e-5)
    with pytest.raises(ValueError, match="save it with `save_pretrained`"):
        fxcast.save(stock, tmp_path / "again")


@pytest.mark.parametrize("preset", ["W4A16", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_a_folder_of_compressed_tensors_opens(preset, tmp_path, recwarn):
    model, scheme = llama(), preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"a": scheme}, ignore=["lm_head"])
    )
    for name, one in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            one.data = (
                torch.rand(one.shape) * 0.01 + 0.005 if "scale" in name else torch.zeros(one.shape)
            ).to(one.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    fxcast.load(loaded := llama(), tmp_path)
    is_wide = scheme.weights.num_bits == 8 and scheme.weights.strategy in ("group", "block")
    assert any("loaded as their values" in str(one.message) for one in recwarn) == is_wide
    assert formats(loaded) or is_wide
    for name, weight in with_values(loaded).named_parameters():
        assert_same(weight, model.get_parameter(name), 1e-6)


def test_a_folder_that_only_fxcast_opens_is_announced(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=1, vocab_size=100)
    fxcast.shrink(model := transformers.GPT2LMHeadModel(config), "int4")
    with pytest.warns(UserWarning, match="only fxcast.load will open"):
        fxcast.save(model, tmp_path)


def _flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-3000] ^= 4
    path.write_bytes(data)


DAMAGES = {
    "is damaged.*have changed": _flip_a_bit,
    "is damaged": lambda path: path.write_bytes(path.read_bytes()[:-10]),
    "safetensors is missing": lambda path: path.unlink(),
    "fxcast is missing": lambda path: next(path.parent.glob("extras-*")).unlink(),
    "has version 2.*upgrade": lambda path: save_file(
        load_file(path), path, {"fxcast version": "2"}
    ),
    "config.json is damaged": lambda path: path.with_name("config.json").write_text("{"),
    "without transforms": lambda path: path.with_name("config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "awq"}})
    ),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_folder_is_refused(message, saved):
    DAMAGES[message](saved / "model.safetensors")
    model = LanguageModel()
    before = list(map(id, model.parameters()))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fxcast.load(model, saved)
    assert list(map(id, model.parameters())) == before


def test_another_architecture_is_refused(saved):
    with pytest.raises(ValueError, match=r"shape \[100, 64\], but the model's has \[100, 32\]"):
        fxcast.load(LanguageModel(32), saved)
    with pytest.raises(ValueError, match=r"does not fit this LlamaForCausalLM.*is missing"):
        fxcast.load(llama(), saved)
    del (smaller := LanguageModel()).norm
    with pytest.raises(ValueError, match=r"no place for 'norm\."):
        fxcast.load(smaller, saved)


def test_a_save_replaces_the_last_one_whole_or_not_at_all(saved, monkeypatch):
    (saved / "tokenizer.json").write_text("{}")
    before = {one: one.read_bytes() for one in saved.iterdir()}

    def filling_the_disk(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if path.name == "model.safetensors":
            raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(folder, "save_file", filling_the_disk)
        fxcast.save(LanguageModel(), saved)
    assert {one: one.read_bytes() for one in saved.iterdir()} == before
    fxcast.save(model := LanguageModel(), saved)
    fxcast.load(loaded := LanguageModel(), saved)
    assert_same(loaded(IDS), model(IDS))
    assert len(list(saved.iterdir())) == len(before)
    assert len({one.stat().st_mode for one in saved.iterdir()}) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_the_original_weights_are_never_overwritten(name, tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / name)
    with pytest.raises(FileExistsError, match="fxcast did not save"):
        fxcast.save(model, tmp_path)


def test_a_damaged_save_can_be_replaced(saved):
    (saved / "model.safetensors").write_bytes(b"")
    fxcast.save(model := LanguageModel(), saved)
    fxcast.load(loaded := LanguageModel(), saved)
    assert_same(loaded(IDS), model(IDS))


def test_caches_shared_memory_and_the_settings_for_generating(tmp_path):
    model, loaded = llama(), llama()
    model.generation_config.eos_token_id = [2, 7]
    model.register_buffer("cache", torch.ones(9), persistent=False)
    model.model.norm.weight.data = model.model.layers[0].input_layernorm.weight.data.normal_()
    fxcast.save(model, tmp_path)
    fxcast.load(loaded, tmp_path)
    assert loaded.generation_config.eos_token_id == [2, 7]
    assert_same(loaded(IDS).logits, model(IDS).logits)


def test_state_that_would_be_lost_is_refused(tmp_path):
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return torch.ones(1)

    with pytest.raises(ValueError, match="'_extra_state' is no parameter or buffer"):
        fxcast.save(Counting(2, 2), tmp_path)
