"""The zoo's models. Each is pretrained where weights are public, or else in a small configuration.

Transformers keep their first `layers` blocks: the rest repeat them, and only add compile time.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Call = Callable[..., Any]

_TOKENS = 16
_TEXT = "It was the best of times, it was the worst of times, it was the age of wisdom, it was the"
_NARROW = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}


@dataclass(frozen=True)
class Size:
    small: bool = False
    """Narrow and random, with nothing to download."""
    layers: int = 2


@dataclass(frozen=True)
class Architecture:
    model: nn.Module
    input: Tensor
    logits: Callable[[Call], Tensor]
    """Runs the model, or its compiled form."""
    pretrained: bool = False
    infer: Callable[[Call], Tensor] | None = None
    """What inference runs, if not `logits`."""
    draws: int = 3
    """How many inputs the error is taken over."""

    def vary(self) -> None:
        """Overwrites the input with another of its kind."""
        if self.input.is_floating_point():
            self.input.normal_()
        elif self.pretrained:
            self.input.copy_(self.input.roll(_TOKENS // 4 + 1, 1))
        else:
            self.input.random_(256)


def _load(
    kind: Any, name: str, size: Size, depth: list[str], **narrow: Any
) -> transformers.PreTrainedModel:
    layers = dict.fromkeys(depth, size.layers)
    if size.small:
        return kind(kind.config_class(**layers, **narrow))
    return kind.from_pretrained(name, dtype=torch.float32, **layers)


def _ids(name: str, size: Size) -> Tensor:
    tokenize = str.encode if size.small else transformers.AutoTokenizer.from_pretrained(name).encode
    return torch.tensor([list(tokenize(_TEXT))[:_TOKENS]])


def _classifier(model: nn.Module, pretrained: bool = False, side: int = 64) -> Architecture:
    images = torch.randn(4, 3, side, side)
    return Architecture(model, images, lambda call: call(images), pretrained)


def gpt2(size: Size) -> Architecture:
    name = "distilbert/distilgpt2"
    narrow = {"n_embd": 128, "n_head": 4, "vocab_size": 256}
    model = _load(transformers.GPT2LMHeadModel, name, size, ["n_layer"], **narrow)
    ids = _ids(name, size)
    return Architecture(model, ids, lambda call: call(ids, use_cache=False).logits, not size.small)


def llama(size: Size) -> Architecture:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    narrow = {**_NARROW, "num_key_value_heads": 2, "vocab_size": 256}
    model = _load(transformers.LlamaForCausalLM, name, size, ["num_hidden_layers"], **narrow)
    ids, prompt = _ids(name, size), _TOKENS // 2

    def generate(call: Call) -> Tensor:
        stand_in = copy.copy(model)
        stand_in.forward = functools.wraps(model.forward)(lambda **inputs: call(**inputs))
        generated = stand_in.generate(
            ids[:, :prompt],
            max_new_tokens=_TOKENS - prompt,
            # Every contender is made to write the same text, so that its logits compare.
            prefix_allowed_tokens_fn=lambda _, text: [int(ids[0, len(text)])],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(generated.logits)

    return Architecture(
        model, ids, lambda call: call(ids, use_cache=False).logits, not size.small, generate
    )


def mixtral(size: Size) -> Architecture:
    """On many tokens, since most of its error is from the few that change experts."""
    config = transformers.MixtralConfig(
        **_NARROW, num_hidden_layers=size.layers, num_key_value_heads=2, vocab_size=256
    )
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(256, (32, _TOKENS))
    return Architecture(model, ids, lambda call: call(ids, use_cache=False).logits, draws=100)


def bert(size: Size) -> Architecture:
    name = "google-bert/bert-base-uncased"
    narrow = {**_NARROW, "vocab_size": 256}
    model = _load(transformers.BertForMaskedLM, name, size, ["num_hidden_layers"], **narrow)
    ids = _ids(name, size)
    return Architecture(model, ids, lambda call: call(ids).logits, not size.small)


def t5(size: Size) -> Architecture:
    name, depth = "google-t5/t5-small", ["num_layers", "num_decoder_layers"]
    narrow = {"d_model": 128, "d_ff": 256, "d_kv": 16, "vocab_size": 256}
    model = _load(transformers.T5ForConditionalGeneration, name, size, depth, **narrow)
    ids = _ids(name, size)
    inputs = {"input_ids": ids, "decoder_input_ids": ids.flip(1), "use_cache": False}
    return Architecture(model, ids, lambda call: call(**inputs).logits, not size.small)


def whisper(size: Size) -> Architecture:
    name, depth = "openai/whisper-tiny", ["encoder_layers", "decoder_layers"]
    narrow = {"d_model": 96, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256}
    model = _load(transformers.WhisperForConditionalGeneration, name, size, depth, **narrow)
    # One second of sound, in place of thirty.
    encoder, positions = model.model.encoder, 50
    encoder.config.max_source_positions = positions
    kept = encoder.embed_positions.weight[:positions].clone()
    encoder.embed_positions = nn.Embedding.from_pretrained(kept)
    inputs = {
        "input_features": torch.randn(1, 80, 2 * positions),
        "decoder_input_ids": _ids(name, size),
        "use_cache": False,
    }
    return Architecture(
        model, inputs["input_features"], lambda call: call(**inputs).logits, not size.small
    )


def wav2vec2(size: Size) -> Architecture:
    name, narrow = "facebook/wav2vec2-base-960h", {**_NARROW, "conv_dim": (32,) * 7}
    model = _load(transformers.Wav2Vec2ForCTC, name, size, ["num_hidden_layers"], **narrow)
    sound = torch.randn(1, 2000)
    return Architecture(model, sound, lambda call: call(sound).logits, not size.small)


def vit(size: Size) -> Architecture:
    name, narrow = "google/vit-base-patch16-224", {**_NARROW, "num_labels": 100}
    kind = transformers.ViTForImageClassification
    model = _load(kind, name, size, ["num_hidden_layers"], **narrow)
    images = torch.randn(2, 3, 48, 48)
    return Architecture(
        model,
        images,
        lambda call: call(images, interpolate_pos_encoding=True).logits,
        not size.small,
    )


def resnet(size: Size) -> Architecture:
    import timm

    if size.small:
        block = timm.models.resnet.BasicBlock
        model = timm.models.ResNet(block, (1,) * 4, channels=(16, 16, 32, 32))
    else:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    # Small batch statistics amplify roundings: the gradients' error varies twofold by input.
    return replace(_classifier(model, pretrained=not size.small), draws=12)


def convnext(size: Size) -> Architecture:
    import timm

    depths = (size.layers,) * 4
    return _classifier(timm.create_model("convnext_atto", depths=depths, ls_init_value=0.1))


def lstm(size: Size) -> Architecture:
    """Sequencer, which reads an image's rows and columns with bidirectional LSTMs."""
    import timm

    stage = {"patch_sizes": (8,), "embed_dims": (192,), "hidden_sizes": (48,), "mlp_ratios": (3,)}
    model = timm.models.sequencer.Sequencer2d(layers=(size.layers,), **stage)
    model.head.fc.reset_parameters()  # timm starts it at zero
    return _classifier(model, side=32)


def swin(size: Size) -> Architecture:
    import torchvision

    stages = {"depths": [size.layers] * 2, "num_heads": [3, 6], "window_size": [4, 4]}
    model = torchvision.models.SwinTransformer([4, 4], 96, **stages, stochastic_depth_prob=0)
    return _classifier(model, side=32)


_TRANSFORMERS = (gpt2, llama, mixtral, bert, t5, whisper, wav2vec2, vit)
ARCHITECTURES = {each.__name__: each for each in (*_TRANSFORMERS, resnet, convnext, lstm, swin)}
