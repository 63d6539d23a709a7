"""The Python in the docs runs.

A `python` block is a whole program. A `py` block is a part of one, and gets the rest from here.
"""

import os
import re
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel

import fxcast.distributed
from fxcast.serving import graph
from tests.fxcast.frameworks import task
from tests.fxcast.frameworks.test_deepspeed import engine_for
from tests.fxcast.serving.models import tiny
from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(fence):
    pattern = re.compile(rf"^```{fence}\n(.*?)^```", re.S | re.M)
    return {
        f"{page.name}-{number}": block
        for page in PAGES
        for number, block in enumerate(pattern.findall(page.read_text()))
    }


BLOCKS = blocks("python")


def _run_the_parts(folder):
    os.chdir(folder)
    for name, block in blocks("py").items():
        if "serve(" in block:
            continue
        model = task.Network()
        given = {
            "torch": torch,
            "fxcast": fxcast,
            "lightning": lightning,
            "DistributedDataParallel": DistributedDataParallel,
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
            "loader": torch.utils.data.DataLoader(task.samples(), task.BATCH),
            "accelerator": Accelerator(cpu=True),
        }
        if "engine" in block:
            given["engine"] = engine_for(model, stage=2)
        if re.search(r"\(trainer|trainer\.add", block):
            arguments = transformers.TrainingArguments(folder, use_cpu=True)
            given["trainer"] = transformers.Trainer(model, arguments)
        if "generate(" in block:
            config = transformers.GPT2Config(n_embd=8, n_layer=0, n_head=1)
            given["model"] = transformers.GPT2LMHeadModel(config).eval()
            given["ids"] = torch.ones(1, 3, dtype=torch.long)
        exec(compile(block, name, "exec"), given)
    return len(blocks("py"))


def test_the_parts_of_programs_run(tmp_path):
    assert run_ranks(2, _run_the_parts, tmp_path)[0] >= 5


@pytest.mark.parametrize(
    "name", [name for name, block in blocks("py").items() if "serve(" in block]
)
def test_a_part_that_serves_runs(name, tmp_path, monkeypatch):
    """A tiny model stands in the place of the hub's, and its graphs run op by op."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(graph, "compile_graph", lambda module, *_, **__: module)
    tiny().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = torch.ones(1, 3, dtype=torch.long)
    exec(blocks("py")[name], {"ids": ids, "tokenizer": lambda *_, **__: {"input_ids": ids}})


@pytest.mark.parametrize("name", BLOCKS)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(BLOCKS[name], name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
