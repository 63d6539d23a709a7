"""Chats with SmolLM2: python examples/serve.py [int8 | int4 | keep]

The first run downloads the weights (270 MB), and compiles for minutes. An empty line ends the chat.
"""

import sys

import transformers

from fxcast.frameworks.transformers import serve

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = serve(NAME, weights=sys.argv[1] if len(sys.argv) > 1 else "int8", warm_up=True)
streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

chat = []
print("Ask a question.")
while question := sys.stdin.readline().strip():
    chat.append({"role": "user", "content": question})
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=200, streamer=streamer)
    answer = tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": answer})
