"""`fxcast.shrink`: replaces a model's weights with their codes."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from fxcast.codegen.quant.scheme import INT4, WEIGHT_SCHEMES, Scheme
from fxcast.layers import Layer, bare_model, is_adapter, layers_of
from fxcast.module_tree import unwrapped
from fxcast.passes.weights.coded import HEAD, Coded, encode, encode_for_inputs
from fxcast.passes.weights.shrunk import ShrunkWeight
from fxcast.patterns import match_names
from fxcast.plan_file import format_named, read_plan

_GRAM_BYTES = 1 << 30
"""The most that one run of the calibration batches collects."""

Plan = Mapping[str, str] | str | os.PathLike[str] | None


def shrink(
    model: nn.Module,
    format: str,
    calibration: Iterable[Any] | None = None,
    precision: Plan = None,
) -> None:
    """Replace the weights of linear layers with codes in `format`, and free them. This is lossy.

    `calibration` holds a few typical batches, with which the rounding errors are compensated. Each
    is a tensor, a tuple or a dict to call the model with. `precision` gives modules other formats.
    """
    model = bare_model(model, "shrink")
    chosen = _choose(model, format_named(format, "shrink", WEIGHT_SCHEMES), precision)
    batches = _listed(calibration)
    console = Console(stderr=True)
    steps = _with_grams(model, list(chosen), batches)
    quiet = not batches or not console.is_terminal
    for layer, gram in track(steps, "Shrinking", len(chosen), console=console, disable=quiet):
        with torch.no_grad(), torch.autocast(layer.weight.device.type, enabled=False):
            layer.install(_encoded(layer, chosen[layer], gram), layer.weight.dtype)


def _encoded(layer: Layer, scheme: Scheme, gram: Tensor | None) -> Coded:
    """Files have a place for factors and means only with a head."""
    if gram is not None:
        return encode_for_inputs(scheme, layer.matrix, gram)
    is_centred = layer.is_head and scheme is not INT4
    is_balanced = is_centred and scheme.is_balanced
    return encode(scheme, layer.matrix, is_balanced=is_balanced, is_centred=is_centred)


def _choose(model: nn.Module, format: str, precision: Plan) -> dict[Layer, Scheme]:
    plan = tuple((unwrapped(pattern), name) for pattern, name in read_plan(precision))
    match = match_names(plan, tuple(unwrapped(name) for name, _ in model.named_modules()))
    match.warn(type(model).__name__)
    layers, chosen = layers_of(model), {}
    if not layers:
        raise ValueError(f"fxcast: {type(model).__name__} has no linear layer that can be shrunk")
    for layer in layers:
        planned = match.formats[unwrapped(layer.name)]
        if planned == "mxfp8":
            raise ValueError(f"fxcast: no weight is held in mxfp8; give {layer.name!r} 'e4m3'")
        scheme = WEIGHT_SCHEMES.get(planned or (HEAD.name if layer.is_head else format))
        is_an_adapter = is_adapter(layer.name)
        if not scheme or layer.is_router or is_an_adapter or isinstance(layer.weight, ShrunkWeight):
            continue
        if layer.weight.is_meta:
            raise ValueError(
                f"fxcast: {layer.name!r} is on the meta device; load its weights first"
            )
        # Files have no place for a part of a block.
        is_ragged = layer.shape[1] % (scheme.block[1] or 1)
        chosen[layer] = WEIGHT_SCHEMES["int8"] if is_ragged else scheme
    return chosen


def _listed(calibration: Iterable[Any] | None) -> list[Any]:
    if calibration is None:
        return []
    if isinstance(calibration, Tensor | Mapping | str):
        raise TypeError("fxcast: 'calibration' takes a list of batches; for one, pass [batch]")
    if not (batches := list(calibration)):
        raise ValueError("fxcast: 'calibration' has no batch; pass None to round without any")
    return batches


def _with_grams(
    model: nn.Module, layers: list[Layer], batches: list[Any]
) -> Iterator[tuple[Layer, Tensor | None]]:
    """Later layers see the inputs that the earlier ones give once they are shrunk."""
    while layers:
        count, room = 0, _GRAM_BYTES
        while count < len(layers) and (room > 0 or not count):
            room, count = room - 4 * layers[count].shape[1] ** 2, count + 1
        now, layers = layers[:count], layers[count:]
        heard = [one for one in now if not one.is_head and one.weight.dim() == 2]
        grams = _grams(model, heard, batches) if batches and heard else {}
        yield from ((one, grams.pop(one, None)) for one in now)


def _grams(model: nn.Module, layers: list[Layer], batches: list[Any]) -> dict[Layer, Tensor]:
    """Of the layers that get finite inputs other than zeros."""
    sums: dict[Layer, Tensor] = {}

    def listener(layer: Layer) -> Any:
        def hear(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            x = (*args, *kwargs.values())[0]
            x = torch.cat(x.unbind()) if x.is_nested else x
            rows = x.reshape(-1, x.shape[-1]).float()
            rows = rows[rows.isfinite().all(1)]
            with torch.autocast(rows.device.type, enabled=False):
                sums[layer] = rows.T @ rows + sums.get(layer, 0)

        return hear

    with contextlib.ExitStack() as undo, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for layer in layers:
            for module in layer.modules:
                undo.enter_context(
                    module.register_forward_pre_hook(listener(layer), with_kwargs=True)
                )
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch) if isinstance(batch, tuple | list) else model(batch)
    return {layer: one for layer, one in sums.items() if 0 < one.trace() < torch.inf}
