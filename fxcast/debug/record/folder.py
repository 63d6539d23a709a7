"""Dump folders. They hold only JSON and text, and nothing in one is ever executed."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxcast.debug.data import VERSION, Data
from fxcast.debug.errors import InputError
from fxcast.debug.record.upgrade import add_missing_fields

MANIFEST = "manifest.json"
_FORMAT = "fxcast dump"
_MOST_MIB, _LIMIT_VARIABLE, _MOST_DIGITS = 512, "FXCAST_MAX_DUMP_MIB", 30
_SIGNS_OF_DAMAGE = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError),
    *(ArithmeticError, RecursionError, MemoryError),
)
_OUR_FILE = re.compile(r"run\.json|graph\d+/(code/)?[\w-][\w.-]*")


def rank() -> int | None:
    """This process's rank, if a launcher such as torchrun started it."""
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() and "WORLD_SIZE" in os.environ else None


class DumpFolder:
    """Writes one process's dump as it grows, so that a crash leaves a folder that opens.

    It replaces an earlier dump, and touches no file that a manifest does not list.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._shown = Path(path) if rank() is None else Path(path) / f"rank{rank()}"
        self.path = self._shown.absolute()  # the program may change its folder
        self._graphs, self._files = 0, dict[str, None]()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if self.exists():
                self._remove_earlier_dump()
            taken = [
                one for one in self.path.glob("*") if re.fullmatch(r"run\.json|graph\d+", one.name)
            ]
            for one in taken:
                if not one.is_dir() or any(file.is_file() for file in one.rglob("*")):
                    raise InputError(f"{one} is not from an fxcast dump; choose another folder")
            self._write_manifest()

    def exists(self) -> bool:
        return (self.path / MANIFEST).exists()

    def add_graph(self, graph: Data) -> None:
        name = f"graph{self._graphs}"
        files = {f"{name}/code/{file}": text for file, text in graph["code"].items()}
        stages = []
        for number, stage in enumerate(graph["stages"]):
            file = f"{name}/{number:02}-{stage['phase']}-{stage['name']}.txt"
            files[file] = stage["graph"] + "\n"
            stages.append({**stage, "graph": file})
        index = {
            **graph,
            "stages": stages,
            "code": {file: f"{name}/code/{file}" for file in graph["code"]},
        }
        self._write({**files, f"{name}/graph.json": json.dumps(index)}, graphs=self._graphs + 1)

    def add_all(self, run: Data) -> None:
        for graph in run["graphs"]:
            self.add_graph(graph)
        self._write({"run.json": json.dumps({**run, "graphs": []})}, self._graphs)

    def _write(self, files: dict[str, str], graphs: int) -> None:
        with self._writing():
            # Listed first, so that a file cut short by a full disk is still known to be ours.
            self._files |= dict.fromkeys(files)
            self._write_manifest()
            for name, text in files.items():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).write_text(text, encoding="utf-8", errors="backslashreplace")
            self._graphs = graphs
            self._write_manifest()

    def _write_manifest(self) -> None:
        manifest = {"format": _FORMAT, "version": VERSION, "graphs": self._graphs}
        draft = self.path / f".fxcast-{MANIFEST}"
        draft.write_text(json.dumps({**manifest, "files": list(self._files)}, indent=1))
        draft.replace(self.path / MANIFEST)

    def _remove_earlier_dump(self) -> None:
        try:
            names = _read_manifest(self.path)["files"]
        except InputError as error:
            raise InputError(f"cannot dump into {self.path}: {error}") from None
        for name in names:
            _inside(self.path, name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise InputError(
                f"cannot write to {self._shown}: {reason}; choose another folder"
            ) from None


def read_dump(path: Path) -> Data:
    """The run in a dump folder. Of a folder of ranks, that of rank 0."""
    if not (path / MANIFEST).exists() and (path / "rank0" / MANIFEST).exists():
        path = path / "rank0"
    manifest = _read_manifest(path)

    text = _Reader(path).text
    with reading(path):
        graphs = [_parsed(text(f"graph{n}/graph.json")) for n in range(manifest["graphs"])]
        for graph in graphs:
            add_missing_fields(graph)
            graph["code"] = {name: text(file) for name, file in graph["code"].items()}
            for stage in graph["stages"]:
                stage["graph"] = text(stage["graph"]).removesuffix("\n")
                if stage["graph"].count("\n") + 1 != max(len(stage["places"]), 1):
                    raise ValueError(f"the graph after {stage['name']} is cut short")
        run = _parsed(text("run.json")) if "run.json" in manifest["files"] else {}
        return {**run, "version": VERSION, "graphs": graphs}


class _Reader:
    """Refuses a file before reading it, if the dump would then be over the limit."""

    def __init__(self, folder: Path) -> None:
        given = os.environ.get(_LIMIT_VARIABLE, "").strip() or str(_MOST_MIB)
        if not given.isdecimal():
            raise InputError(f"{_LIMIT_VARIABLE} takes a whole number of MiB, not {given!r}")
        self._folder, self._most_mib, self._bytes = folder, int(given), 0

    def text(self, name: str) -> str:
        path = self._folder / name if name == MANIFEST else _inside(self._folder, name)
        if not path.is_file():
            raise FileNotFoundError(f"it has no file {name}")
        self._bytes += path.stat().st_size
        if self._bytes > self._most_mib << 20:
            raise InputError(
                f"the dump in {self._folder} is over the limit of {self._most_mib} MiB; if it is "
                f"sound, raise {_LIMIT_VARIABLE}, or make it again with --stage or --module"
            )
        return path.read_text(encoding="utf-8")


def _parsed(text: str) -> Any:
    """Refuses numbers and characters that no run can have written."""

    def whole(digits: str) -> int:
        if len(digits) > _MOST_DIGITS:
            raise ValueError(f"a number has {len(digits)} digits")
        return int(digits)

    parsed = json.loads(text, parse_int=whole)
    json.dumps(parsed, ensure_ascii=False).encode(errors="surrogateescape")
    return parsed


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong with the data of a dump is reported as damage."""
    try:
        yield
    except InputError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"the dump in {path} is damaged ({reason}); make it again") from None


def _read_manifest(path: Path) -> Data:
    if not (path / MANIFEST).is_file():
        raise InputError(
            f"{path} is not a dump folder; make one with: fxcast dump -o DIR script.py"
        )
    with reading(path):
        manifest: Data = _parsed(_Reader(path).text(MANIFEST))
        if manifest.get("format") != _FORMAT:
            raise InputError(f"{path / MANIFEST} is not fxcast's; name another folder")
        if manifest["version"] != VERSION:
            raise InputError(
                f"the dump in {path} has version {manifest['version']}; upgrade fxcast"
            )
        for name in manifest["files"]:
            _inside(path, name)
    return manifest


def _inside(folder: Path, name: str) -> Path:
    """A file that a dump names. It may not lead out of the folder, by its name or by a link."""
    path = folder / name
    if not _OUR_FILE.fullmatch(name) or not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"the dump in {folder} is damaged (it names {name!r}); make it again")
    return path
