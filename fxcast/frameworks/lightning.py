"""fxcast under Lightning: `Trainer(callbacks=[FxcastCallback(wire="e4m3")])`."""

import contextlib
import math
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden

from fxcast.distributed.compress import check_settings, compress_unless_alone
from fxcast.distributed.handle import Handle
from fxcast.frameworks.first_call import warning_of_eager
from fxcast.frameworks.window import Window
from fxcast.options import parse_options

# Not `forward`, which many modules lack. A step that calls it takes it into its own graph.
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class FxcastCallback(Callback):
    """Compiles the module's steps. With `wire` set, also compresses gradients, which is lossy.

    It then logs the wire's statistics, and keeps the error feedback in Lightning's checkpoints.
    `options` are the backend's, and `settings` are those of `fxcast.distributed.compress`.
    """

    def __init__(
        self, wire: str | None = None, *, options: Mapping[str, Any] | None = None, **settings: Any
    ) -> None:
        check_settings(wire, settings)
        parse_options(None, options)
        self.wire, self.options, self.settings = wire, dict(options or {}), settings
        self.handle: Handle | None = None
        self._loaded: dict[str, Any] = {}
        self._replaced: dict[str, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        def compile_step(step: Callable[..., Any]) -> Callable[..., Any]:
            return warning_of_eager(torch.compile(step, backend="fxcast", options=self.options))

        wrappers: dict[str, Callable[..., Any]] = {
            name: compile_step for name in _STEPS if is_overridden(name, pl_module)
        }
        # Logging has nothing to compile, and Dynamo fails on it in torch 2.13.
        wrappers["log"] = wrappers["log_dict"] = torch.compiler.disable
        for name, wrap in wrappers.items():
            self._replaced[name] = vars(pl_module).get(name)
            method = getattr(pl_module, name)
            if isinstance(method, types.MethodType):
                # Bound after wrapping, so that a copy of the module runs on its own weights.
                setattr(pl_module, name, types.MethodType(wrap(method.__func__), method.__self__))
            else:
                setattr(pl_module, name, wrap(method))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leaves the module as it was."""
        while self._replaced:
            name, own = self._replaced.popitem()
            delattr(pl_module, name)
            if own is not None:
                setattr(pl_module, name, own)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not by the strategy's `ddp_comm_hook`, which Lightning ignores off CUDA.
        if self.wire is None:
            return
        model = trainer.strategy.model or pl_module
        self.handle = compress_unless_alone(model, self.wire, **self.settings)
        loaded, self._loaded = self._loaded, {}
        if loaded:
            try:
                self.handle.load_state_dict(loaded)
            except ValueError as error:
                # Not an error: it is one entry of a file that the user cannot easily edit.
                warnings.warn(f"fxcast resumes without error feedback: {error}", stacklevel=2)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.handle is None:
            return
        stats = self.handle.stats()["per_rank"]
        per_device = {name: stats[name] for name in ("bytes_before", "bytes_after")}
        # Lightning's batch size and its limit_*_batches count for one device.
        if math.isfinite(trainer.num_training_batches):
            per_device["batches_per_epoch"] = trainer.num_training_batches
        with contextlib.suppress(MisconfigurationException), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # its advice is about `self.log`
            per_device["batch_size"] = extract_batch_size(batch)
        figures = {
            f"fxcast/{name}_{scope}": float(figure * devices)
            for name, figure in per_device.items()
            for scope, devices in (("per_device", 1), ("global", trainer.world_size))
        }
        if stats["sampled_error"] is not None:
            figures["fxcast/sampled_error"] = stats["sampled_error"]
        pl_module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank, and writes what rank 0 returns."""
        if self.handle is None or not self.handle.residuals:
            return self._loaded
        return self.handle.gather_state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict


class LightningWatch(Window, Callback):
    """`fxcast.watch` for `steps` optimizer steps, from step `start` on."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.step_begins(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.steps_ended(trainer.global_step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.close()
