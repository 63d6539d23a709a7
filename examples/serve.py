"""A chat model answers with its weights kept narrow: python examples/serve.py [keep | int8 | int4]

The pretrained weights (270 MB) are downloaded on the first run, which also compiles for minutes.
"""

import sys
import time

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WEIGHTS = sys.argv[1] if len(sys.argv) > 1 else "keep"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
question = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
prompt = prompt.to(DEVICE)


def answer(label: str) -> None:
    for _ in range(2):  # the first time compiles
        start = time.perf_counter()
        with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
            ids = model.generate(**prompt, max_new_tokens=32, disable_compile=True)
        seconds = time.perf_counter() - start
    new = ids[0, prompt.input_ids.shape[1] :]
    print(f"{label}, {len(new) / seconds:.0f} tokens a second: {tokenizer.decode(new)!r}")


answer("eager")
model.compile(backend="fxcast", options={"weights": WEIGHTS})
answer(WEIGHTS)
