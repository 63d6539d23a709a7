"""The files of a saved model.

`model.safetensors` holds what transformers reads. What only fxcast reads is in a second file of
the same kind, which the first one names. So replacing the first switches to a new model at once.
"""

import contextlib
import json
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

VERSION = 1

WEIGHTS = "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
_VERSION, _EXTRAS, _CHECKSUMS = "fxcast version", "fxcast extras", "fxcast checksums"


def write(
    folder: Path, shared: Mapping[str, Tensor], own: Mapping[str, Tensor], texts: Mapping[str, str]
) -> None:
    """`own` may have tensors of the same names as `shared`, and those then win in `reading`."""
    earlier = list(folder.glob("extras-*.fxcast"))
    if _has_other_weights(folder, bool(earlier)):
        raise FileExistsError(
            f"fxcast: {folder} holds weights that fxcast did not save; choose another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    extras = f"extras-{uuid.uuid4().hex[:12]}.fxcast"
    with tempfile.TemporaryDirectory(".partial", dir=folder) as name:
        draft = Path(name)
        try:
            _write_file(draft / extras, own, {})
            _write_file(draft / WEIGHTS, shared, {_EXTRAS: extras})
        except SafetensorError as error:
            raise OSError(f"fxcast: cannot write to {folder}: {error}") from None
        for file, text in texts.items():
            (draft / file).write_text(text, encoding="utf-8")
        for file in (extras, *texts, WEIGHTS):
            (draft / file).replace(folder / file)
    for path in earlier:
        path.unlink()


def _has_other_weights(folder: Path, was_saved_to: bool) -> bool:
    """Their `config.json` would be replaced too."""
    try:
        is_foreign = (folder / WEIGHTS).exists() and _VERSION not in _metadata(folder / WEIGHTS)
    except ValueError:
        is_foreign = not was_saved_to
    return is_foreign or (folder / _INDEX).exists() or any(folder.glob("pytorch_model*.bin"))


def _write_file(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    checksums = json.dumps({name: _checksum(one) for name, one in tensors.items()})
    header = {"format": "pt", _VERSION: str(VERSION), _CHECKSUMS: checksums, **metadata}
    path.touch()
    usual = path.stat().st_mode
    save_file(dict(tensors), path, header)
    path.chmod(usual)  # safetensors would leave it to its owner alone


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def _metadata(path: Path) -> dict[str, str]:
    with _named(path), safe_open(path, "pt") as file:
        return file.metadata() or {}


@contextlib.contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(
            f"fxcast: {path} is missing; give the whole folder of a saved model"
        ) from None
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"fxcast: {path} is damaged; save or copy it again: {error}") from None


class Reader:
    """The tensors of a folder that fxcast or transformers wrote."""

    def __init__(self, folder: Path) -> None:
        paths = [folder / WEIGHTS]
        if not paths[0].exists() and (folder / _INDEX).exists():
            paths = [folder / one for one in set(read_json(folder / _INDEX)["weight_map"].values())]
        elif (metadata := _metadata(paths[0])).get(_VERSION, str(VERSION)) != str(VERSION):
            raise ValueError(
                f"fxcast: {folder} has version {metadata[_VERSION]}, and this release reads "
                f"{VERSION}; upgrade fxcast"
            )
        elif _EXTRAS in metadata:
            paths.append(folder / Path(metadata[_EXTRAS]).name)
        self.paths: dict[str, Path] = {}
        self._checksums: dict[str, int] = {}
        for path in paths:
            with _named(path), safe_open(path, "pt") as file:
                self.paths |= dict.fromkeys(file.keys(), path)
                self._checksums |= json.loads((file.metadata() or {}).get(_CHECKSUMS, "{}"))

    def is_extra(self, name: str) -> bool:
        return self.paths[name].suffix == ".fxcast"

    def read(self, name: str) -> Tensor | None:
        """A view of the file, which is mapped anew for each: its pages count as resident."""
        if (path := self.paths.get(name)) is None:
            return None
        with _named(path), safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            if name in self._checksums and self._checksums[name] != _checksum(tensor):
                raise SafetensorError(f"the bytes of {name!r} have changed")
        return tensor


def read_json(path: Path) -> Any:
    with _named(path):
        return json.loads(path.read_bytes())
