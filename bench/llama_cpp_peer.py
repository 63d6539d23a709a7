"""llama.cpp as a peer, through `llama-cpp-python` and `gguf`. It runs the same weights."""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np

_QUIET = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(_QUIET, None)


def write(model: Any, folder: Path, formats: list[str]) -> None:
    """Writes a Llama of transformers as `Q4_0.gguf` and so on, without a tokenizer."""
    config, wide = model.config, folder / "wide.gguf"
    file = gguf.GGUFWriter(wide, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbouring pairs
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        values = weight.detach().half() if weight.dim() == 2 else weight.detach().float()
        file.add_tensor(names.get_name(name, (".weight",)), values.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    for format in formats:
        how = llama.llama_model_quantize_default_params()
        how.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{format}")
        paths = bytes(wide), bytes(folder / f"{format}.gguf")
        if llama.llama_model_quantize(*paths, ctypes.byref(how)):
            raise RuntimeError(f"llama.cpp could not write {format}")
    wide.unlink()


class Peer:
    def __init__(self, path: Path, threads: int) -> None:
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        how = llama.llama_context_default_params()
        how.n_ctx, how.n_threads, how.n_threads_batch = 512, threads, threads
        self._context = llama.llama_init_from_model(model, how)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Greedily."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        for _ in range(count):
            ids = (llama.llama_token * len(prompt))(*prompt)
            if llama.llama_decode(self._context, llama.llama_batch_get_one(ids, len(prompt))):
                raise RuntimeError("llama.cpp could not decode")
            logits = llama.llama_get_logits_ith(self._context, -1)
            prompt = [int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())]
            yield prompt[0]
