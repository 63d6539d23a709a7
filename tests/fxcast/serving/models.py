"""Tiny models of transformers, and a comparison of `generate` with eager's."""

import copy

import torch
import transformers

from tests.eager import FP32, assert_same

VOCABULARY = 128

_DECODER = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"initializer_range": 0.1, "bos_token_id": 1},
}

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_DECODER, tie_word_embeddings=True),
    "sliding": lambda: transformers.MistralConfig(**_DECODER, sliding_window=4),
    "experts": lambda: transformers.MixtralConfig(**_DECODER, num_local_experts=4),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4, n_positions=256, bos_token_id=1
    ),
    "t5": lambda: transformers.T5Config(
        **{"vocab_size": VOCABULARY, "d_model": 64, "d_ff": 96, "d_kv": 16},
        **{"num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    ),
}


def tiny(name="llama", dtype=FP32):
    config = CONFIGS[name]()
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config, dtype=dtype)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


def request(batch=2, length=7, new=3, **more):
    ids = torch.randint(2, VOCABULARY, (batch, length))
    mask = (torch.arange(length) >= torch.arange(batch)[:, None] % length).long()
    return {"input_ids": ids, "attention_mask": mask, "max_new_tokens": new, **more}


def in_eager(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        for name in ("forward", "generate"):
            vars(module).pop(name, None)
    return twin


def assert_generates_as_in_eager(model, arguments, tolerance=1e-4, reference=None):
    """Unless they are sampled or searched, the tokens are fixed, so that near ties do not count."""
    is_greedy = not (arguments.get("do_sample") or arguments.get("num_beams"))
    if is_greedy:
        arguments = {
            "prefix_allowed_tokens_fn": lambda at, ids: [2 + at + len(ids) % 50]
        } | arguments
    results = []
    for one in (model, reference or in_eager(model)):
        torch.manual_seed(0)
        results.append(one.generate(**arguments, return_dict_in_generate=True, output_logits=True))
    got, want = results
    assert torch.equal(got.sequences, want.sequences)
    for pair in zip(got.logits, want.logits, strict=True):
        assert_same(*pair, tolerance)
    return got, want
