"""The text that language models are measured on: the prose of Python's own manual."""

from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 128


def prose_windows(name: str) -> Tensor:
    prose = " ".join(" ".join(topics.values()).split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(prose, verbose=False).input_ids
    return torch.tensor(ids).unfold(0, _TOKENS, _TOKENS)
