"""A model from its name or its folder."""

import os
from pathlib import Path
from typing import Any

import transformers
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from transformers.utils import find_adapter_config_file

from fxcast.saving.loading import load


def open_model(name: str | os.PathLike[str]) -> Any:
    """A folder of codes is read without its weights ever being wide."""
    place = str(folder := Path(name).expanduser())
    if find_adapter_config_file(place) and not (folder / "config.json").exists():
        import peft

        base = open_model(peft.PeftConfig.from_pretrained(place).base_model_name_or_path)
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
    if not config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    return transformers.AutoModelForSeq2SeqLM
