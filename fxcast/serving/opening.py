"""A model from its name or its folder."""

import os
from pathlib import Path
from typing import Any

import transformers
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from transformers.utils.peft_utils import find_adapter_config_file

from fxcast.saving.loading import load


def open_model(name: str | os.PathLike[str]) -> Any:
    """A folder of codes is read without its weights ever being wide."""
    place = str(folder := Path(name).expanduser())
    is_a_path = not isinstance(name, str) or name.startswith((".", "~")) or folder.is_absolute()
    if is_a_path and not folder.is_dir():
        raise FileNotFoundError(f"fxcast: {name} is no folder; give a model's folder or its name")
    if find_adapter_config_file(place) and not (folder / "config.json").exists():
        import peft

        base = open_model(str(peft.PeftConfig.from_pretrained(place).base_model_name_or_path))
        return peft.PeftModel.from_pretrained(base, place)
    config = transformers.AutoConfig.from_pretrained(place)
    kind = _class_for(config)
    if not (hasattr(config, "quantization_config") or any(folder.glob("extras-*.fxcast"))):
        return kind.from_pretrained(place, dtype="auto")
    vars(config).pop("quantization_config", None)
    with init_empty_weights(include_buffers=False):
        model = kind.from_config(config)
    model.tie_weights()
    load(model, folder if folder.is_dir() else snapshot_download(place))
    return model


def _class_for(config: Any) -> Any:
    mappings = {
        "AutoModelForSpeechSeq2Seq": transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    }
    for name, mapping in mappings.items():
        if type(config) in mapping:
            return getattr(transformers, name)
    is_two = config.is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if is_two else transformers.AutoModelForCausalLM
