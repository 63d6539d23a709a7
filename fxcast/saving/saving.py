"""`fxcast.save`."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxcast.layers import Layer, layers_of, require_module
from fxcast.module_tree import unwrapped
from fxcast.passes.runtime.kept_ops import kept_scheme
from fxcast.passes.weights.shrunk import ShrunkWeight
from fxcast.saving import compressed_tensors
from fxcast.saving import folder as files


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the parameters and buffers of `model`, with shrunk weights as their codes.

    For a model of transformers, the folder is one that stock transformers opens too.
    """
    require_module(model, "save")
    is_pretrained = hasattr(model, "save_pretrained") and hasattr(model, "config")
    layers = {id(one.weight): one for one in layers_of(model)}
    state = model.state_dict(keep_vars=True)
    if odd := [name for name, one in state.items() if not isinstance(one, Tensor) or one.is_meta]:
        raise ValueError(f"fxcast: {odd[0]!r} is no tensor with values, and so cannot be saved")
    shared: dict[str, Tensor] = {}
    own: dict[str, Tensor] = {}
    formats, foreign = {}, []
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_shared, name = name in state, unwrapped(name)
        if not isinstance(tensor, ShrunkWeight):
            (shared if is_shared else own)[name] = _stored(tensor)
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
        foreign += [layer.name] * layer.is_transposed
    texts = _configs(model, formats, list(layers.values())) if is_pretrained else {}
    files.write(Path(folder).expanduser(), shared, own, texts)
    if is_pretrained and foreign:
        warnings.warn(
            f"fxcast: only fxcast.load will open {folder}, since compressed-tensors knows no layer "
            f"but Linear, and {foreign[0]!r} is none",
            stacklevel=2,
        )


def _stored(tensor: Tensor) -> Tensor:
    """safetensors refuses tensors that share memory."""
    is_a_part = tensor.nbytes != tensor.untyped_storage().nbytes()
    return (
        tensor.detach()
        .to("cpu", copy=is_a_part, memory_format=torch.contiguous_format)
        .contiguous()
    )


def _configs(model: Any, formats: dict[str, str], layers: list[Layer]) -> dict[str, str]:
    config = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    config["architectures"] = [type(getattr(model, "_orig_mod", model)).__name__]
    if formats:
        others = [name for one in layers if (name := unwrapped(one.name)) not in formats]
        config["quantization_config"] = compressed_tensors.config_for(formats, others)
    texts = {"config.json": json.dumps(config, indent=2) + "\n"}
    if generation := getattr(model, "generation_config", None):
        texts["generation_config.json"] = generation.to_json_string()
    return texts
