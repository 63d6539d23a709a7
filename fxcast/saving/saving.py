"""`fxcast.save`."""

import json
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fxcast.layers import Layer, bare_model, layers_of
from fxcast.module_tree import unwrapped
from fxcast.passes.runtime.kept_ops import kept_scheme
from fxcast.passes.weights.shrunk import ShrunkWeight
from fxcast.saving import compressed_tensors
from fxcast.saving import folder as files


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the parameters and buffers of `model`, with shrunk weights as their codes.

    For a model of transformers, the folder is one that stock transformers opens too.
    """
    model = bare_model(model, "save")
    is_pretrained = any(one.__name__ == "PreTrainedModel" for one in type(model).__mro__)
    layers = {id(one.weight): one for one in layers_of(model)}
    state = model.state_dict(keep_vars=True)
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    _check(model, state, set(map(id, tensors.values())))
    shared: dict[str, Tensor] = {}
    own: dict[str, Tensor] = {}
    formats, foreign = {}, []
    plain = (one for one in tensors.values() if not isinstance(one, ShrunkWeight))
    holders = Counter(one.untyped_storage().data_ptr() for one in plain)
    for name, tensor in tensors.items():
        is_shared, name = name in state, unwrapped(name)
        if not isinstance(tensor, ShrunkWeight):
            (shared if is_shared else own)[name] = _stored(
                tensor, holders[tensor.untyped_storage().data_ptr()] > 1
            )
            continue
        layer, coded = layers[id(tensor)], tensor.as_stored()
        parts = compressed_tensors.tensors_of(coded, tensor.shown.depth)
        named = {name + suffix: _stored(one) for suffix, one in parts.items()}
        # That format has no place for a head's means, nor for the codes of an embedding.
        if is_pretrained and (layer.is_head or len(layer.holders) > 1):
            shared[name] = _stored(tensor.dequantize())
            own |= named
            continue
        shared |= named
        formats[unwrapped(layer.name)] = kept_scheme(coded.codes.dtype, False).name
        foreign += [layer.name] * (not layer.is_linear)
    texts = _configs(model, formats, list(layers.values())) if is_pretrained else {}
    files.write(Path(folder).expanduser(), shared, own, texts)
    if is_pretrained and foreign:
        warnings.warn(
            f"fxcast: only fxcast.load will open {folder}, since compressed-tensors knows no layer "
            f"but Linear, and {foreign[0]!r} is none",
            stacklevel=2,
        )


def _check(model: nn.Module, state: dict[str, Any], known: set[int]) -> None:
    for name, one in state.items():
        if id(one) not in known or one.is_meta:
            raise ValueError(
                f"fxcast: {name!r} is no parameter or buffer with values, and so cannot be saved"
            )
    if getattr(model, "hf_quantizer", None):
        raise ValueError(
            "fxcast: transformers has quantized this model; save it with `save_pretrained`"
        )


def _stored(tensor: Tensor, shares_memory: bool = False) -> Tensor:
    """safetensors refuses tensors that share memory, or that are a part of theirs."""
    copy = shares_memory or tensor.nbytes != tensor.untyped_storage().nbytes()
    return tensor.detach().to("cpu", copy=copy).contiguous()


def _configs(model: Any, formats: dict[str, str], layers: list[Layer]) -> dict[str, str]:
    config = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    config["architectures"] = [type(model).__name__]
    if formats:
        others = [name for one in layers if (name := unwrapped(one.name)) not in formats]
        config["quantization_config"] = compressed_tensors.config_for(
            formats, others, model.base_model_prefix
        )
    texts = {"config.json": json.dumps(config, indent=2) + "\n"}
    if generation := getattr(model, "generation_config", None):
        texts["generation_config.json"] = generation.to_json_string()
    return texts
