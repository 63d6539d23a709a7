"""Compiled steps on disk, so that a second process traces nothing."""

import contextlib
import hashlib
import importlib.metadata
import pickle
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fxcast import caching, observer
from fxcast.codegen.cpu.toolchain import cache_directory
from fxcast.passes.context import Machine
from fxcast.serving import compat
from fxcast.serving.call import Call
from fxcast.serving.graph import Graph

_LIBRARIES = ("torch", "triton", "transformers", "peft")


class Shelf:
    """The graphs of one key. A file that is damaged or cannot be written only costs time."""

    def __init__(self, key: object, options: Mapping[str, Any]) -> None:
        is_watched = observer.recordings or observer.wrappers or options.get("dump_dir")
        self._folder = cache_directory() if compat.caches_are_on() and not is_watched else None
        self._name = _digest((key, sorted(options.items()), _surroundings()))

    def find(self, call: Call) -> Graph | None:
        for path in sorted(self._folder.glob(f"{self._name}-*.graph")) if self._folder else []:
            with contextlib.suppress(OSError):
                if (found := _read(path)) and found[0].fits(call):
                    return replace(found[0], compiled=compat.deserialized(found[1]))
        return None

    def put(self, graph: Graph) -> None:
        if not (self._folder and (code := compat.serialized(graph.compiled))):
            return
        contents = pickle.dumps((replace(graph, compiled=tuple), code))
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            draft = Path(scratch) / "draft"
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
            draft.replace(self._folder / f"{self._name}-{_digest(graph.guards)}.graph")


def _read(path: Path) -> tuple[Graph, bytes] | None:
    stored = path.read_bytes()
    digest, contents = stored[:32], stored[32:]
    return pickle.loads(contents) if hashlib.sha256(contents).digest() == digest else None


def _surroundings() -> object:
    versions = [importlib.metadata.version(one) for one in _LIBRARIES if one in sys.modules]
    gpu = torch.cuda.get_device_properties() if torch.cuda.is_initialized() else None
    devices = Machine.here(), dict(torch.cpu.get_capabilities()), gpu and gpu.name
    return caching.source_digest(), sys.version, versions, devices, compat.inductor_settings()


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
