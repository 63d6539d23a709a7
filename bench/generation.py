"""Times `serve` through `generate`, beside llama.cpp: python -m bench.generation [MODEL ...]

It needs `pip install llama-cpp-python gguf`, which compiles for this CPU. Each contender has its
own process, which starts from a saved file with warm caches. They take turns at one request.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import fxcast
from bench.settings import describe_machine
from bench.timing import Timing
from fxcast.frameworks.transformers import serve

_PROMPT, _NEW_TOKENS, _ROUNDS = list(range(1000, 1128)), 64, 7
_FORMATS = "int4", "Q4_0", "int8", "Q8_0"

_LLAMA_1B = {
    **{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192},
    **{"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8},
    "tie_word_embeddings": True,
}

_MODELS: dict[str, Callable[[], Any]] = {
    "smollm2": lambda: transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
    "1b": lambda: transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**_LLAMA_1B), dtype=torch.bfloat16
    ),
}


def _write(name: str, folder: Path, format: str) -> None:
    model = _MODELS[name]()
    if format.startswith("Q"):
        from bench import llama_cpp_peer

        llama_cpp_peer.write(model, folder, [format])
    else:
        fxcast.shrink(model, format)
        fxcast.save(model, folder / format)


class _Clock:
    """A streamer. It gets the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _contender(folder: Path, format: str) -> Callable[[int], list[float]]:
    """What makes a request, and gives the time of each new token."""
    if format.startswith("Q"):
        from bench.llama_cpp_peer import Peer

        peer = Peer(folder / f"{format}.gguf", torch.get_num_threads())
        return lambda count: [time.perf_counter() for _ in peer.generate(_PROMPT, count)]
    model = serve(folder / format, format)

    def request(count: int) -> list[float]:
        ids, clock = torch.tensor([_PROMPT]), _Clock()
        how = {"max_new_tokens": count, "do_sample": False, "eos_token_id": 0, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **how)
        return clock.times[1:]

    return request


def _mebibytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else 0


_process: dict[str, Any] = {}


def _start(folder: Path, format: str) -> float:
    """Gives the seconds from the imports to the first token."""
    _process["imports"], start = _mebibytes("VmRSS"), time.perf_counter()
    _process["request"] = _contender(folder, format)
    return _process["request"](2)[0] - start


def _round() -> tuple[float, float, float]:
    start = time.perf_counter()
    first, *_, last = times = _process["request"](_NEW_TOKENS + 1)
    assert len(times) == _NEW_TOKENS + 1, "the model has ended its text early"
    return first - start, last - first, _mebibytes("VmHWM") - _process["imports"]


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _compare(name: str, folder: Path, formats: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cold = {}
    for format in formats:
        with _new_process() as process:
            if not any(folder.glob(f"{format}*")):
                process.submit(_write, name, folder, format).result()
            start = time.perf_counter()
            process.submit(_start, folder, format).result()
            cold[format] = time.perf_counter() - start
    processes = {format: _new_process() for format in formats}
    starts = {key: one.submit(_start, folder, key).result() for key, one in processes.items()}
    rounds = [
        {key: one.submit(_round).result() for key, one in processes.items()} for _ in range(_ROUNDS)
    ]
    print(f"{name:8}{'decoding':>16}{'prefill':>16}{'peak':>11}{'first token':>13}{'cold':>8}")
    for format, process in processes.items():
        prefills, decodings, peaks = zip(*(one[format] for one in rounds), strict=True)
        timings = (_NEW_TOKENS, Timing(decodings)), (len(_PROMPT), Timing(prefills))
        rates = "".join(f"{n / one.median:9.1f}/s ±{one.spread / 2:3.0%}" for n, one in timings)
        print(f"{format:8}{rates}{peaks[-1]:7.0f} MiB{starts[format]:11.1f} s{cold[format]:6.0f} s")
        process.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=[[], *_MODELS], metavar="MODEL")
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=list(_FORMATS))
    parser.add_argument("--folder", type=Path, help="keeps the saved models for the next run")
    arguments = parser.parse_args()
    print(describe_machine("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models or _MODELS:
            _compare(name, (arguments.folder or Path(scratch)) / name, arguments.formats)


if __name__ == "__main__":
    main()
