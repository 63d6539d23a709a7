"""distilgpt2 writes text and ResNet-18 trains, under bf16 autocast: eager, Inductor and fxcast.

    python examples/quickstart.py [generate] [train]

The pretrained weights (400 MB) are downloaded on the first run.
"""

import copy
import sys
import time
from collections.abc import Callable

import timm
import torch
import transformers
from torch import nn

import fxcast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = {"eager": None, "Inductor": "inductor", "fxcast": "fxcast"}

# Runs a model, and returns a tensor to compare and a line to show.
Job = Callable[[nn.Module, bool], tuple[torch.Tensor, str]]


def autocast(enabled: bool) -> torch.autocast:
    return torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=enabled)


def generate() -> None:
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The best way to learn is", return_tensors="pt").to(DEVICE)

    def job(model: nn.Module, mixed: bool) -> tuple[torch.Tensor, str]:
        with autocast(mixed):
            result = model.generate(
                **prompt,
                max_new_tokens=12,
                pad_token_id=tokenizer.eos_token_id,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return result.logits[0], repr(tokenizer.decode(result.sequences[0]))

    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    compare("distilgpt2 generates 12 tokens (error: the first token's logits)", model, job)


def train() -> None:
    torch.manual_seed(0)
    images = torch.randn(4, 3, 64, 64, device=DEVICE)
    labels = torch.randint(1000, (4,), device=DEVICE)
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True).to(DEVICE).train()

    def job(model: nn.Module, mixed: bool) -> tuple[torch.Tensor, str]:
        model.load_state_dict(pretrained.state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        losses, logits = [], []
        for _ in range(3):
            with autocast(mixed):
                logits.append(model(images))
                loss = nn.functional.cross_entropy(logits[-1], labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(f"{loss.item():.2f}")
        return logits[0].detach(), f"loss {', '.join(losses)}"

    compare("ResNet-18 takes 3 steps (error: the first step's logits)", pretrained, job)


def compare(title: str, original: nn.Module, job: Job) -> None:
    print(f"\n{title}\n{'':10}{'error vs fp32':>14}{'seconds':>9}", flush=True)
    exact, _ = job(copy.deepcopy(original), False)
    for label, backend in BACKENDS.items():
        model = copy.deepcopy(original)
        if backend:
            torch.compiler.reset()
            model.compile(backend=backend)
            with fxcast.explaining() as report:
                job(model, True)
        start = time.perf_counter()
        result, line = job(model, True)
        seconds = time.perf_counter() - start
        error = (result.float() - exact).norm() / exact.norm()
        print(f"{label:10}{error:14.2e}{seconds:9.2f}  {line}", flush=True)
    counts = report.cast_counts()
    after = ", ".join(f"{count} {fate}" for fate, count in counts.items() if fate != "traced")
    print(f"casts in {len(report.graphs)} graphs: {counts['traced']} before; after: {after}")


if __name__ == "__main__":
    jobs = {"generate": generate, "train": train}
    if unknown := set(sys.argv[1:]) - set(jobs):
        sys.exit(f"unknown job {unknown.pop()!r}; the jobs are {', '.join(jobs)}")
    transformers.logging.disable_progress_bar()
    print(f"On {DEVICE}. Each compiled row first compiles, for up to a few minutes.")
    for chosen in sys.argv[1:] or jobs:
        jobs[chosen]()
