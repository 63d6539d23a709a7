"""A program that embeds prose with MiniLM, as a service would: python -m bench.embedding"""

from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import transformers

_NAME = "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS = [" ".join(one.split()) for one in topics.values() if len(one) > 1000][:16]


def embedder(compile: Callable = lambda model: model) -> Callable[[], torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_NAME)
    model = compile(transformers.AutoModel.from_pretrained(_NAME).eval())

    def embed() -> torch.Tensor:
        texts = [one[:1000] for one in _TEXTS]
        batch = tokenizer(texts, truncation=True, max_length=128, padding=True, return_tensors="pt")
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            tokens = model(**batch).last_hidden_state
        return (tokens * batch.attention_mask[..., None]).mean(1)

    return embed


if __name__ == "__main__":
    embed = embedder()
    for _ in range(100):
        embed()
