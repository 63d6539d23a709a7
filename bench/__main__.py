"""Times fxcast beside its peers, and writes JSON, a table and plots."""

import argparse
import json
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from bench import casts, quantization
from bench.plots import plot
from bench.row import Row, table
from bench.settings import Settings, describe_machine, keep_freed_memory


def _models(settings: Settings) -> Iterator[Row]:
    # Only this section needs the model libraries.
    from bench.cold import cold_start
    from bench.contenders import CONTENDERS
    from bench.models import time_workload
    from bench.workloads import WORKLOADS

    for name in list(WORKLOADS)[: 1 if settings.quick else None]:
        timings, errors = time_workload(name, list(CONTENDERS), settings.device)
        details = {"relative error": errors}
        for contender in () if settings.quick else ("fxcast", "Inductor"):
            for figure, value in cold_start(name, contender, settings.device).items():
                details.setdefault(figure, {})[contender] = value
        yield Row("models", name, timings, details=details)


SECTIONS = {
    "casts": casts.sweep,
    "small": casts.small_tensors,
    "quantization": quantization.sweep,
    "models": _models,
}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="one size, one model, fewer rounds")
    parser.add_argument("--log2-sizes", type=int, nargs="+", metavar="N", help="2^N elements")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; the sections are {', '.join(SECTIONS)}")
    return arguments


def _default_exponents(device: str, quick: bool) -> list[int]:
    if device == "cpu":
        return [22] if quick else [*range(10, 27, 2)]
    # An input, the results being compared and a copy are all held at once.
    room = torch.cuda.mem_get_info()[0] // 24
    return [n for n in ([26] if quick else [*range(10, 31, 2), 31]) if 1 << n <= room]


def _write(machine: dict[str, str], sections: dict[str, list[Row]], directory: Path) -> str:
    rows = [row.to_dict() for section in sections.values() for row in section]
    (directory / "results.json").write_text(
        json.dumps({"machine": machine, "rows": rows}, indent=1)
    )
    parts = [", ".join(f"{key}: {value}" for key, value in machine.items())]
    for name, section in sections.items():
        parts += f"## {name}", table(section)
        parts += [
            f"{row.case}, {figure}: " + ", ".join(f"{who} {n:.4g}" for who, n in values.items())
            for row in section
            for figure, values in row.details.items()
        ]
    text = "\n\n".join(parts) + "\n"
    (directory / "results.md").write_text(text, encoding="utf-8")
    return text


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    torch.set_num_threads(arguments.threads)
    keep_freed_memory()
    warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")  # Inductor's, on two rows.
    exponents = arguments.log2_sizes or _default_exponents(arguments.device, arguments.quick)
    settings = Settings(arguments.device, tuple(1 << n for n in exponents), arguments.quick)
    machine = describe_machine(arguments.device)
    arguments.output.mkdir(parents=True, exist_ok=True)

    start, text = time.monotonic(), ""
    sections: dict[str, list[Row]] = {}
    for name in arguments.sections or SECTIONS:
        print(f"Timing {name}", flush=True)
        for row in SECTIONS[name](settings):
            sections.setdefault(name, []).append(row)
            progress = f"{row.title}: {row.timings['fxcast']}, {row.speedup:.2f}x the best peer"
            print(f"{time.monotonic() - start:6.0f} s  {progress}", flush=True)
            # After every row, so that an interrupted run keeps what it has measured.
            text = _write(machine, sections, arguments.output)
        if name in sections:
            plot(sections[name], arguments.output / f"{name}.png")
    print(f"\n{text}\nWritten to {arguments.output}")


if __name__ == "__main__":
    main()
