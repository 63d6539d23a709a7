"""Gives a step's arguments one form, so that calls which differ only in form share a graph."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from fxcast.serving.call import tokens_of


class Arguments:
    def __init__(self, module: Any, reads_text: bool) -> None:
        self._module = module
        self._names = list(inspect.signature(module.forward).parameters)
        self._takes_mask = reads_text and "attention_mask" in self._names

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._names, args, strict=False)) | kwargs
        if (tokens := tokens_of(named)) is not None:
            cache = next((one for one in named.values() if isinstance(one, Cache)), None)
            named |= self._new_cache(named) if cache is None else {}
            named |= self._mask(named, tokens, cache)
            if type(kept := named.get("logits_to_keep")) is int and kept > 1:
                places = torch.arange(tokens.shape[1], device=tokens.device)
                named["logits_to_keep"] = places[-kept:]
        return {name: named[name] for name in sorted(named) if named[name] is not None}

    def _new_cache(self, named: dict[str, Any]) -> dict[str, Cache]:
        """The one that the model would make for itself."""
        config = self._module.config
        if config.is_encoder_decoder or not named.get("use_cache"):
            return {}
        names = [one for one in ("cache", "past_key_values") if one in self._names]
        return {name: DynamicCache(config=config) for name in names[:1]}

    def _mask(self, named: dict[str, Any], tokens: Tensor, cache: Cache | None) -> dict[str, Any]:
        mask = named.get("attention_mask")
        if mask is None and self._takes_mask:
            past = 0 if cache is None else cache.get_seq_length()
            encoded = named.get("encoder_outputs")
            length = past + tokens.shape[1] if encoded is None else encoded[0].shape[1]
            mask = tokens.new_ones((len(tokens), length), dtype=torch.long)
        return {"attention_mask": mask.long()} if torch.is_tensor(mask) and mask.dim() == 2 else {}
