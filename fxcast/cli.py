"""The `fxcast` command. It imports torch only to run a program, so that help is instant."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Literal, TextIO

import typer
from rich.text import Text

from fxcast.debug import comms, diff, explanation, lint, numerics, stages
from fxcast.debug.folder import DumpFolder, InputError, rank, read_dump, reading
from fxcast.debug.page import write_page
from fxcast.debug.program import Program
from fxcast.debug.summary import VERSION, Data
from fxcast.debug.text import NOTHING_COMPILED, line, show

FOUND, BAD_INPUT = 1, 2

_EXIT_CODES = (
    "Exit status: the program's own if that is not 0; else 1 for findings that were to fail, or "
    "for differences; 2 for bad input; otherwise 0."
)

app = typer.Typer(
    help="Dump, explain and debug the precision of an unmodified PyTorch script.",
    epilog=f"Example: fxcast numerics --steps 3 train.py --lr 0.1\n\n{_EXIT_CODES}",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Target = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET [ARGS]...",
        help="A script with its arguments, a module:factory, a .pt2 file, or a dump folder.",
    ),
]
IsModule = Annotated[bool, typer.Option("-m", help="TARGET is a module, as with python -m.")]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print JSON alone; other output goes to stderr.")
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="DIR", help="Save a dump folder.")
]
Steps = Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N training steps.")]
Autocast = Annotated[
    str | None, typer.Option(metavar="DTYPE", help="bf16 or fp16, for a .pt2 file or a factory.")
]


def _command(name: str, example: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    # Whatever follows the target is the program's, even if it looks like one of our options.
    settings = {"allow_interspersed_args": name in ("diff", "report")}
    return app.command(
        name, epilog=f"Example: {example}\n\n{_EXIT_CODES}", context_settings=settings
    )


class _Session:
    """One command's way from its arguments to its output and exit status."""

    def __init__(self, as_json: bool) -> None:
        self.status, self._as_json = 0, as_json
        self._damage: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self._stdout: TextIO = sys.stdout
        if as_json:
            # By descriptor and for good, since C code, children and exit handlers print too.
            self._stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
            os.dup2(2, 1)

    def obtain(
        self,
        target: list[str],
        is_module: bool,
        autocast: str | None,
        output: Path | None,
        steps: int | None,
        select: Callable[[Data], Data] = lambda run: run,
        **how: bool,
    ) -> Data:
        """The run that `target` names or makes, saved if that was asked."""
        path = Path(target[0])
        if not is_module and path.is_dir():
            self._damage = reading(path)
            with reading(path):
                run = select(read_dump(path))
            folder = DumpFolder(output) if output else None
        else:
            program = Program(target[0], target[1:], is_module, autocast)
            program.check()
            folder = DumpFolder(output) if output else None  # before the run, which may be long
            from fxcast.debug.gather import gather

            run, self.status = gather(program, steps=steps, progress=_progress, **how)
            try:
                run = select(run)
            except InputError:
                _save(run, folder)  # a mistyped filter loses nothing
                raise
        _save(run, folder)
        return run

    def finish(
        self,
        data: Callable[[], Data],
        text: Callable[[], Iterable[Text]],
        fails: Callable[[Data], object] = lambda _: False,
    ) -> None:
        with self._damage:
            found = data()
            lines = [] if self._as_json else list(text())
            failed = fails(found)
        sys.stdout.flush()
        with contextlib.suppress(BrokenPipeError):
            if rank() and found.get("faults"):
                show([line(f"Rank {rank()}:", "bold"), *text()], sys.stderr)
            elif not rank() and self._as_json:
                print(json.dumps(found, indent=1), file=self._stdout, flush=True)
            elif not rank():
                show(lines, self._stdout)
        raise typer.Exit(self.status or (FOUND if failed else 0))


def _save(run: Data, folder: DumpFolder | None) -> None:
    if folder:
        for graph in run["graphs"]:
            folder.add_graph(graph)
        folder.add_run(run)


def _progress(message: str) -> None:
    if not rank():
        show([line(f"fxcast: {message}", "dim")], sys.stderr)


def _warn_if_empty(run: Data, as_json: bool) -> None:
    if as_json and not run["graphs"]:
        _progress(NOTHING_COMPILED)


@_command("dump", "fxcast dump --stage simplify --module encoder -o dump/ train.py")
def _dump(
    target: Target,
    stage: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this pass, phase, phase-pass, or 'code'."),
    ] = None,
    module: Annotated[
        str | None, typer.Option(metavar="PATH", help="Only this module's ops.")
    ] = None,
    device: Annotated[
        Literal["cuda"] | None,
        typer.Option(help="Show a CPU program as it would compile for a GPU."),
    ] = None,
    is_module: IsModule = False,
    as_json: AsJson = False,
    output: Output = None,
    steps: Steps = None,
    autocast: Autocast = None,
) -> None:
    """Each graph after each pass, and the generated code. Printed, unless -o is given."""
    session = _Session(as_json)
    run = session.obtain(
        target,
        is_module,
        autocast,
        output,
        steps,
        lambda run: stages.select(run, stage or (), module),
        on_cuda=bool(device),
    )
    _warn_if_empty(run, as_json)
    saved = [line(f"Graphs written to {output}: {len(run['graphs'])}")]
    session.finish(lambda: run, lambda: saved if output and run["graphs"] else stages.as_text(run))


@_command("explain", "fxcast explain --steps 1 train.py")
def _explain(
    target: Target,
    is_module: IsModule = False,
    as_json: AsJson = False,
    output: Output = None,
    steps: Steps = None,
    autocast: Autocast = None,
) -> None:
    """Autocast regions, each op's dtype, and what became of each cast."""
    session = _Session(as_json)
    run = session.obtain(target, is_module, autocast, output, steps)
    _warn_if_empty(run, as_json)
    session.finish(lambda: explanation.as_data(run), lambda: explanation.as_text(run))


@_command("numerics", "fxcast numerics --steps 100 train.py")
def _numerics(
    target: Target,
    fail: Annotated[bool, typer.Option("--fail", help="Exit with 1 if there is a fault.")] = False,
    is_module: IsModule = False,
    as_json: AsJson = False,
    output: Output = None,
    steps: Steps = None,
    autocast: Autocast = None,
) -> None:
    """The line at which values first overflow, vanish or become NaN."""
    session = _Session(as_json)
    run = session.obtain(target, is_module, autocast, output, steps, watch_values=True)
    session.finish(
        lambda: numerics.as_data(run),
        lambda: numerics.as_text(run),
        lambda data: fail and data["faults"],
    )


@_command("lint", "fxcast lint --steps 1 --fail-on error train.py")
def _lint(
    target: Target,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="Exit with 1 on a code, 'error' or 'warning'."),
    ] = None,
    is_module: IsModule = False,
    as_json: AsJson = False,
    output: Output = None,
    steps: Steps = None,
    autocast: Autocast = None,
) -> None:
    """Habits that cost precision or time, each with its fix."""
    session, failing = _Session(as_json), lint.codes_for(fail_on or ())
    run = session.obtain(target, is_module, autocast, output, steps)
    _warn_if_empty(run, as_json)
    session.finish(
        lambda: lint.as_data(run),
        lambda: lint.as_text(run),
        lambda data: any(one["code"] in failing for one in data["findings"]),
    )


@_command("comms", "torchrun --nproc-per-node 2 -m fxcast comms --steps 5 train.py")
def _comms(
    target: Target,
    is_module: IsModule = False,
    as_json: AsJson = False,
    output: Output = None,
    steps: Steps = None,
    autocast: Autocast = None,
) -> None:
    """Each collective's dtype and bytes, before and after fxcast."""
    session = _Session(as_json)
    run = session.obtain(target, is_module, autocast, output, steps)
    session.finish(lambda: comms.as_data(run), lambda: comms.as_text(run))


@_command("diff", "fxcast diff dump/graph0/04-joint-lower.txt dump/graph0/06-joint-simplify.txt")
def _diff(first: Path, second: Path, as_json: AsJson = False) -> None:
    """Compare two stage files or two dump folders, ignoring how nodes are numbered."""
    data = diff.as_data(first, second)
    _Session(as_json).finish(lambda: data, lambda: diff.as_text(data), lambda data: data["changes"])


@_command("report", "fxcast numerics -o dump/ train.py && fxcast report dump/")
def _report(
    folder: Path,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default FOLDER/report.html."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """A dump folder as one HTML page that works offline."""
    page = (
        output / "report.html" if output and output.is_dir() else output or folder / "report.html"
    )
    with reading(folder):
        write_page(read_dump(folder), page)
    _Session(as_json).finish(
        lambda: {"version": VERSION, "page": str(page)}, lambda: [line(f"Wrote {page}")]
    )


@_command("doctor", "fxcast doctor --json")
def _doctor(as_json: AsJson = False) -> None:
    """Versions, CPU features, compiler and GPU, and which kernels will run."""
    session = _Session(as_json)
    from fxcast.debug import doctor

    data = doctor.as_data()
    session.finish(lambda: data, lambda: doctor.as_text(data))


def main() -> None:
    try:
        app(prog_name="fxcast")
    except InputError as error:
        show([line(f"fxcast: {error}".replace("\n", " "), "red")], sys.stderr)
        sys.exit(BAD_INPUT)
