"""distilgpt2 and ResNet-18 under bf16 autocast: eager, Inductor, fxcast, and 8-bit products.

    python examples/quickstart.py [generate] [train] [read]

The pretrained weights (400 MB) are downloaded on the first run. `read` has the 8-bit row, since
only its products are large enough to gain. Without bf16 instructions it takes several minutes.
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
# The arguments of `torch.compile` for each row.
ROWS = {"eager": {}, "Inductor": {"backend": "inductor"}, "fxcast": {"backend": "fxcast"}}
CODES = "e4m3" if DEVICE == "cuda" else "int8"
EIGHT_BITS = {f"+ {CODES}": {"backend": "fxcast", "options": {"matmul": CODES}}}

# Runs a model, and returns a tensor to compare and a line to show.
Job = Callable[[nn.Module, bool], tuple[torch.Tensor, str]]


def autocast(enabled: bool) -> torch.autocast:
    return torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=enabled)


def read() -> None:
    name = "distilbert/distilgpt2"
    text = transformers.AutoTokenizer.from_pretrained(name)(nn.Module.__doc__).input_ids
    ids = torch.tensor(text, device=DEVICE).unfold(0, 128, 8)[:16]
    ids = ids.repeat(16 if DEVICE == "cuda" else 1, 1)

    def job(model: nn.Module, mixed: bool) -> tuple[torch.Tensor, str]:
        with autocast(mixed), torch.no_grad():
            logits = model(ids, use_cache=False, logits_to_keep=8).logits
        return logits, ""

    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    title = f"distilgpt2 reads {len(ids)} texts of 128 tokens (error: the last 8 tokens' logits)"
    compare(title, model, job, ROWS | EIGHT_BITS)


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


def compare(title: str, original: nn.Module, job: Job, rows: dict[str, dict] = ROWS) -> None:
    print(f"\n{title}\n{'':10}{'error vs fp32':>14}{'seconds':>9}", flush=True)
    exact, _ = job(copy.deepcopy(original), False)
    for label, how in rows.items():
        model = copy.deepcopy(original)
        if how:
            torch.compiler.reset()
            model.compile(**how)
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
    jobs = {"generate": generate, "train": train, "read": read}
    if unknown := set(sys.argv[1:]) - set(jobs):
        sys.exit(f"unknown job {unknown.pop()!r}; the jobs are {', '.join(jobs)}")
    transformers.logging.disable_progress_bar()
    print(f"On {DEVICE}. Each compiled row first compiles, for up to a few minutes.")
    for chosen in sys.argv[1:] or jobs:
        jobs[chosen]()
