"""Trains LoRA on a 4-bit SmolLM2, saves both, and serves them: python examples/fine_tune.py"""

import sys

import peft
import torch
import transformers

import fxcast
from fxcast.frameworks.transformers import attach, serve

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
fxcast.shrink(model, "int4")
fxcast.save(model, "tuned/base")
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "down_proj"]))

question, answer = "Q: What is fxcast?\nA:", " A compiler for mixed precision.\n"
ids = tokenizer((question + answer) * 16, max_length=256, truncation=True).input_ids
arguments = transformers.TrainingArguments(
    "tuned",
    bf16=True,
    use_cpu=device == "cpu",
    per_device_train_batch_size=2,
    learning_rate=3e-3,
    num_train_epochs=1,
    save_strategy="no",
)
samples = [{"input_ids": ids, "labels": ids}] * 40
trainer = transformers.Trainer(model, arguments, train_dataset=samples)
attach(trainer, options={"activations": "int8"})
trainer.train()
trainer.save_model("tuned/adapter")

base = serve("tuned/base")
model = serve(peft.PeftModel.from_pretrained(base, "tuned/adapter").to(device))
prompt = tokenizer(question, return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=7, do_sample=False)[0]))
