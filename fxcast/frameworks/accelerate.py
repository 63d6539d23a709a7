"""fxcast under Accelerate, whose `dynamo_backend` takes only torch's own names."""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn

from fxcast import compat
from fxcast.distributed.compress import compress_unless_alone
from fxcast.distributed.handle import Handle
from fxcast.frameworks import state_file
from fxcast.frameworks.first_call import warning_of_eager
from fxcast.options import parse_options

_model_numbers: "weakref.WeakKeyDictionary[Accelerator, Iterator[int]]"
_model_numbers = weakref.WeakKeyDictionary()


def prepare(
    accelerator: Accelerator, *objects: Any, options: Mapping[str, Any] | None = None
) -> Any:
    """`accelerator.prepare(*objects)`, with each model among them compiled by fxcast."""
    for model in objects:
        if isinstance(model, nn.Module):
            compile_in_place(accelerator, model, options)
    return accelerator.prepare(*objects)


def compress(
    accelerator: Accelerator, model: nn.Module, wire: str | None = "e4m3", **settings: Any
) -> Handle:
    """`fd.compress` for a prepared model, with its state in `save_state` and `load_state`.

    In a single process nothing is sent, and the handle counts nothing.
    """
    handle = compress_unless_alone(model, wire, **settings)

    def subfolder(folder: str) -> Path:
        """Keeps the states of several models apart."""
        return Path(folder) / f"fxcast_{number}" if number else Path(folder)

    number = next(_model_numbers.setdefault(accelerator, itertools.count()))
    accelerator.register_save_state_pre_hook(
        lambda models, weights, folder: state_file.save(handle, subfolder(folder))
    )
    accelerator.register_load_state_pre_hook(
        lambda models, folder: state_file.load(handle, subfolder(folder))
    )
    return handle


def compile_in_place(
    accelerator: Accelerator, model: nn.Module, options: Mapping[str, Any] | None
) -> None:
    """In place, so that the keys of checkpoints gain no prefix."""
    if accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        raise ValueError(
            "Accelerate would compile the model a second time; leave dynamo_backend, "
            "and Trainer's torch_compile, unset"
        )
    parse_options(None, options)  # now, and not at the first step
    model.compile(backend="fxcast", options=dict(options or {}))
    compat.wrap_compiled_call(model, warning_of_eager)
