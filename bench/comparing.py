"""Checks `fxcast compare` against direct timings: python -m bench.comparing [SCRIPT ...]

In those the candidates take turns in one process. The Trainer's is a whole epoch of its example.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from bench import embedding
from bench.timing import measure
from examples.network import Network, samples
from fxcast.debug.data import Data
from fxcast.debug.text import plain_text
from fxcast.debug.views.comparison import as_text
from fxcast.frameworks.transformers import attach

_TRAINER = Path(__file__).parent.parent / "examples" / "with_trainer.py"


def _embedder(row: Data) -> Callable[[], object]:
    how = {"backend": row["backend"], "options": row["options"]}
    return embedding.embedder(functools.partial(torch.compile, **how, disable=not row["backend"]))


def _trainer(row: Data) -> Callable[[], object]:
    how = {"bf16": True, "use_cpu": True, "num_train_epochs": 1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("output", per_device_train_batch_size=64, **how)
    trainer = transformers.Trainer(Network(), arguments, train_dataset=samples())
    if row["backend"] == "inductor":
        trainer.model.compile()
    else:
        attach(trainer, wire="e4m3", options=row["options"])
    return trainer.train


_SCRIPTS = {"minilm": (embedding.__file__, _embedder), "trainer": (_TRAINER, _trainer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", choices=[[], *_SCRIPTS], metavar="SCRIPT")
    torch._dynamo.config.recompile_limit = 64
    for name in parser.parse_args().scripts or _SCRIPTS:
        script, stepper = _SCRIPTS[name]
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            command = sys.executable, "-m", "fxcast", "compare", "--json", script
            data = json.loads(subprocess.check_output(command))
            with contextlib.redirect_stdout(sys.stderr):
                timings = measure({row["name"]: stepper(row) for row in data["candidates"]})
        print(plain_text(as_text({"comparison": data})))
        for row in data["candidates"]:
            direct = timings["as it is"].median / timings[row["name"]].median
            print(
                f"{row['name']}: {direct:.2f}x directly, off by {row['speedup'] / direct - 1:+.0%}"
            )


if __name__ == "__main__":
    main()
