"""fxcast under transformers: `serve`, and a Trainer, whose own options refuse our backend."""

import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fxcast import compat
from fxcast.distributed.compress import check_settings, compress_unless_alone
from fxcast.distributed.handle import Handle
from fxcast.frameworks import state_file
from fxcast.frameworks.accelerate import compile_in_place
from fxcast.frameworks.only_loss import avoid_graph_breaks, take_only_the_loss
from fxcast.frameworks.window import Window
from fxcast.options import parse_options
from fxcast.serving.serve import serve

__all__ = ["Attachment", "TrainerWatch", "attach", "serve"]


def attach(
    trainer: Trainer,
    wire: str | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "Attachment":
    """Compiles the trainer's model. With `wire` set, also compresses its gradients, which is lossy.

    `options` are the backend's, and `settings` are those of `fxcast.distributed.compress`.
    """
    check_settings(wire, settings)
    attachment = Attachment(trainer, wire, options, settings)
    attachment.compile()
    trainer.add_callback(attachment)
    take_only_the_loss(trainer)
    train = trainer.train

    # Callbacks are not told which checkpoint a run resumes from, nor which trial it is.
    @functools.wraps(train)
    def remembering(
        resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        attachment.resumed_from, attachment.trial = resume_from_checkpoint, trial
        # transformers' layers set a context variable, which would leave each of them in eager.
        with compat.allowing_effects_in_checkpoints():
            return train(resume_from_checkpoint, trial, *args, **kwargs)

    trainer.train = remembering  # type: ignore[method-assign]
    return attachment


class Attachment(TrainerCallback):
    """The callback that `attach` adds. `handle` has the statistics, once training has begun."""

    def __init__(
        self,
        trainer: Trainer,
        wire: str | None,
        options: Mapping[str, Any] | None,
        settings: Mapping[str, Any],
    ) -> None:
        self.handle: Handle | None = None
        self.resumed_from: object = None
        self.trial: Any = None
        self._trainer, self._wire, self._options, self._settings = trainer, wire, options, settings
        self._compiled: object = None
        self._compressed: object = None

    def compile(self) -> None:
        """With `model_init`, each run has a new model."""
        model: Any = self._trainer.model
        if model is self._compiled:
            return
        self._compiled = model
        if self._trainer.args.n_gpu > 1 and not self._trainer.is_model_parallel:
            parse_options(None, self._options)
            warnings.warn(
                "fxcast does not compile this model: with several GPUs in one process the Trainer "
                "uses DataParallel, whose replicas would all run on the first GPU's weights. "
                "Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU.",
                stacklevel=3,
            )
        else:
            compile_in_place(self._trainer.accelerator, model, self._options)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.compile()
        wrapped: Any = self._trainer.model_wrapped
        avoid_graph_breaks(wrapped)
        if self._wire is not None and wrapped is not self._compressed:
            self.handle = compress_unless_alone(wrapped, self._wire, **self._settings)
            self._compressed = wrapped
        if self.handle and self.resumed_from:
            named = self.resumed_from if isinstance(self.resumed_from, str | os.PathLike) else None
            state_file.load(self.handle, named or self._checkpoint(state))

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self.handle and not args.save_only_model:
            state_file.save(self.handle, self._checkpoint(state))

    def _checkpoint(self, state: TrainerState) -> Path:
        """In a search, each trial has a folder of its own."""
        folder = self._trainer._get_output_dir(trial=self.trial)
        return Path(folder) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"


class TrainerWatch(Window, TrainerCallback):
    """`fxcast.watch` for `steps` optimizer steps, from step `start` on."""

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.step_begins(state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.steps_ended(state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.close()
