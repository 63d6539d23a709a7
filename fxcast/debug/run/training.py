"""Follows a training loop from outside: its steps, and what GradScaler does with them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fxcast.debug import compat
from fxcast.debug.run.program import Enough
from fxcast.module_tree import instances_of


class Training:
    """A step ends when gradients are used: by a scaler's update, or else by an optimizer.

    In a program that has no optimizer, each backward pass is a step.
    """

    def __init__(self, most_steps: int | None = None, first_step: int = 0) -> None:
        self.steps = first_step
        """How many have ended."""
        self.scale: float | None = None
        """The loss scale, once a GradScaler is in use."""
        self.is_in_update = False
        self.on_loss: list[Callable[[list[Tensor]], None]] = []
        """Told what a backward pass is about to start from."""
        self.on_gradients: list[Callable[[], None]] = []
        self.before_update: list[Callable[[Optimizer], None]] = []
        self.after_update: list[Callable[[Optimizer], None]] = []
        self.on_step: list[Callable[[bool], None]] = []
        """Told whether the scaler skipped the step that ends."""
        self._most_steps = most_steps
        self.has_optimizer, self._has_gradients = bool(instances_of(Optimizer)), False
        self._depth = 0

    @property
    def is_in_backward(self) -> bool:
        return self._depth > 0

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
            _surrounded(Optimizer, "__init__", self._optimizer_made),
            _surrounded(torch.autograd, "backward", self._backward),
            _surrounded(torch.amp.GradScaler, "scale", self._scale),
            _surrounded(torch.amp.GradScaler, "update", self._update),
            register_optimizer_step_pre_hook(torch.compiler.disable(self._optimizer_steps)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._optimizer_stepped)),
        ):
            yield

    def _optimizer_made(self, call: Callable[[], Any], *_: Any, **__: Any) -> Any:
        self.has_optimizer = True
        return call()

    def _backward(self, call: Callable[[], Any], tensors: Any, *_: Any, **__: Any) -> Any:
        is_outermost = not self._depth  # reentrant checkpoints call it again
        for hear in self.on_loss if is_outermost else ():
            hear([one for one in compat.leaves(tensors) if isinstance(one, Tensor)])
        self._depth += 1
        try:
            result = call()
        finally:
            self._depth -= 1
        self._has_gradients = True
        for listener in self.on_gradients if is_outermost else ():
            listener()
        if is_outermost and not self.has_optimizer:
            self._end_step(skipped=False)
        return result

    def _scale(
        self, call: Callable[[], Any], scaler: torch.amp.GradScaler, *_: Any, **__: Any
    ) -> Any:
        result = call()
        if scaler.is_enabled():
            self.scale = scaler.get_scale()
        return result

    def _update(
        self, call: Callable[[], Any], scaler: torch.amp.GradScaler, *_: Any, **__: Any
    ) -> Any:
        before, result = scaler.get_scale(), call()
        self._end_step(skipped=scaler.get_scale() < before)
        return result

    def _optimizer_steps(self, optimizer: Optimizer, *_: Any) -> None:
        for listener in self.before_update:
            listener(optimizer)
        self.is_in_update = True

    def _optimizer_stepped(self, optimizer: Optimizer, *_: Any) -> None:
        self.is_in_update = False
        for listener in self.after_update:
            listener(optimizer)
        if self.scale is None:
            self._end_step(skipped=False)

    def _end_step(self, skipped: bool) -> None:
        if not self._has_gradients:
            return
        self._has_gradients = False
        for listener in self.on_step:
            listener(skipped)
        self.steps += 1
        if self.steps == self._most_steps:
            raise Enough(0)


def _surrounded(
    owner: object, name: str, around: Callable[..., Any]
) -> contextlib.AbstractContextManager[object]:
    """Has `around(call, *args)` run in the place of a function, where `call()` is the original."""
    original = getattr(owner, name)

    def surrounded(*args: Any, **kwargs: Any) -> Any:
        return around(lambda: original(*args, **kwargs), *args, **kwargs)

    # Traced into a compiled step, it would run only once.
    untraced = functools.wraps(original)(torch.compiler.disable(surrounded))
    return mock.patch.object(owner, name, untraced)
