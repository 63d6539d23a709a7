"""`fxcast.load`."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from fxcast.layers import Layer, bare_model, layers_of
from fxcast.module_tree import unwrapped
from fxcast.passes.weights.coded import Coded
from fxcast.saving.compressed_tensors import OF_ACTIVATIONS, SUFFIXES, weight_from
from fxcast.saving.folder import Reader, read_json

_GENERATION = "generation_config.json"


def load(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Give `model` the tensors that `fxcast.save` or compressed-tensors wrote, or else nothing.

    Each keeps its dtype and its device in the model. From the meta device it goes to the CPU.
    """
    model = bare_model(model, "load")
    path = Path(folder).expanduser()
    loader = _Loader(model, path)
    with torch.inference_mode(False):
        loaded = [(loader.tensor_for(places), places) for places in loader.groups()]
    loader.finish()
    if (generation := getattr(model, "generation_config", None)) and (path / _GENERATION).exists():
        model.generation_config = generation.from_dict(read_json(path / _GENERATION))
    for tensor, places in loaded:
        for name in places:
            above, _, key = name.rpartition(".")
            setattr(model.get_submodule(above), key, tensor)


def _check_config(path: Path) -> None:
    config = read_json(path / "config.json") if (path / "config.json").exists() else {}
    described = config.get("quantization_config") or {"quant_method": "compressed-tensors"}
    if described.get("quant_method") != "compressed-tensors" or described.get("transform_config"):
        raise ValueError(
            f"fxcast: {path} is quantized in another way than by compressed-tensors without "
            "transforms; load the original model, and shrink that"
        )


class _Loader:
    def __init__(self, model: nn.Module, path: Path) -> None:
        self._path, self._reader, self._kind = path, Reader(path), type(model).__name__
        _check_config(path)
        self._layers: dict[int, Layer] = {id(one.weight): one for one in layers_of(model)}
        self._state = set(model.state_dict(keep_vars=True))
        parameters = model.named_parameters(remove_duplicate=False)
        self._tensors = dict((*parameters, *model.named_buffers(remove_duplicate=False)))
        self._places: dict[int, list[str]] = defaultdict(list)
        """The names of each tensor."""
        for name, tensor in self._tensors.items():
            self._places[id(tensor)].append(name)
        self._unplaced = self._reader.paths.keys() - map(unwrapped, self._tensors)
        self._widened: list[str] = []

    def groups(self) -> Iterator[list[str]]:
        """The names of each tensor to load. Tied weights part if the folder's differ."""
        for places in self._places.values():
            stored = [one for one in places if self._is_stored(unwrapped(one))]
            apart = [one for one in stored[1:] if not self._are_alike(stored[0], one)]
            yield [one for one in places if one not in apart]
            yield from ([one] for one in apart)

    def _is_stored(self, name: str) -> bool:
        return name in self._reader.paths or f"{name}_scale" in self._unplaced

    def _are_alike(self, *names: str) -> bool:
        if any(f"{unwrapped(one)}_scale" in self._unplaced for one in names):
            return False
        first, second = (self._reader.read(unwrapped(one)) for one in names)
        return first is not None and second is not None and torch.equal(first, second)

    def tensor_for(self, places: list[str]) -> Tensor:
        old, names = self._tensors[places[0]], list(map(unwrapped, places))
        device, layer = (
            torch.device("cpu") if old.is_meta else old.device,
            self._layers.get(id(old)),
        )
        stored, is_state = self._reader.paths, places[0] in self._state
        if not (is_state or old.is_meta):  # such as a cache, which the model has made for itself
            return old
        coded = [one for one in names if f"{one}_scale" in self._unplaced]
        name = next(iter(coded or [one for one in names if one in stored]), names[0])
        new = self._weight(layer, name) if coded else self._reader.read(name)
        if isinstance(new, Coded):
            assert layer
            # The codes are copied as they are laid out. One more copy would fragment the heap.
            rest = (one if one is None else one.to(device, copy=True) for one in new[2:])
            scales = new.scales.to(device, copy=not new.has_words)
            return layer.shrunk(Coded(new.codes.to(device), scales, *rest), old.dtype)
        if new is None:
            cure = "" if is_state else "; leave the buffers off the meta device"
            raise self._misfit(f"{name!r} is missing{cure}")
        if new.shape != old.shape and is_state:
            shapes = f"{[*new.shape]}, but the model's has {[*old.shape]}"
            raise self._misfit(f"{name!r} has the shape {shapes}")
        new = new.to(device, old.dtype, copy=True)
        return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new

    def _weight(self, layer: Layer | None, name: str) -> Coded | Tensor:
        if layer is None:
            raise self._misfit(f"{name!r} is quantized, but is no weight of a linear layer here")
        parts = {suffix: self._reader.read(name + suffix) for suffix in SUFFIXES}
        if parts["_packed"] is None:  # else these are the values, which only transformers needs
            parts[""] = self._reader.read(name)
        try:
            weight = weight_from(parts.get, *layer.shape)
        except ValueError as error:
            raise self._misfit(f"{name!r} {error}") from None
        if isinstance(weight, Coded):
            return weight
        self._widened.append(name)
        weight = weight.reshape(*layer.weight.shape[:-2], -1, weight.shape[1])
        return weight.mT.contiguous() if layer.is_transposed else weight

    def finish(self) -> None:
        known = {unwrapped(name) + suffix for name in self._tensors for suffix in ("", *SUFFIXES)}
        left = [
            one
            for one in self._reader.paths
            if not (one in known or one.endswith(OF_ACTIVATIONS) or self._reader.is_extra(one))
        ]
        if left:
            raise self._misfit(f"the model has no place for {left[0]!r}")
        if self._widened:
            warnings.warn(
                f"fxcast: {len(self._widened)} weights, such as {self._widened[0]!r}, have scales "
                "that no product here takes, and are loaded as their values; `fxcast.shrink` "
                "makes them small",
                stacklevel=3,
            )

    def _misfit(self, why: str) -> ValueError:
        return ValueError(
            f"fxcast: {self._path} does not fit this {self._kind}, which is unchanged: {why}"
        )
