"""Follows a training loop from outside: its steps, and what GradScaler does with them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxcast.debug.run.program import Enough


class Training:
    """A step ends when gradients are used: by a scaler's update, or else by an optimizer.

    In a program that has no optimizer, each backward pass is a step.
    """

    def __init__(self, most_steps: int | None) -> None:
        self.steps = 0
        """How many have ended."""
        self.scale: float | None = None
        """The loss scale, once a GradScaler is in use."""
        self.on_step: list[Callable[[bool], None]] = []
        """Told whether the scaler skipped the step that ends."""
        self._most_steps = most_steps
        self._has_optimizer = self._has_gradients = False
        self._depth = 0

    @property
    def is_in_backward(self) -> bool:
        return self._depth > 0

    def install(self) -> None:
        """For the rest of the process."""
        _surround(torch.optim.Optimizer, "__init__", self._optimizer_made)
        _surround(torch.autograd, "backward", self._backward)
        _surround(torch.amp.GradScaler, "scale", self._scale)
        _surround(torch.amp.GradScaler, "update", self._update)
        register_optimizer_step_post_hook(torch.compiler.disable(self._optimizer_stepped))

    def _optimizer_made(self, call: Callable[[], Any], *_: Any) -> Any:
        self._has_optimizer = True
        return call()

    def _backward(self, call: Callable[[], Any], *_: Any) -> Any:
        self._depth += 1  # reentrant checkpoints call it again
        try:
            result = call()
        finally:
            self._depth -= 1
        self._has_gradients = True
        if not self._depth and not self._has_optimizer:
            self._end_step(skipped=False)
        return result

    def _scale(self, call: Callable[[], Any], scaler: torch.amp.GradScaler, *_: Any) -> Any:
        result = call()
        if scaler.is_enabled():
            self.scale = scaler.get_scale()
        return result

    def _update(self, call: Callable[[], Any], scaler: torch.amp.GradScaler, *_: Any) -> Any:
        before, result = scaler.get_scale(), call()
        self._end_step(skipped=scaler.get_scale() < before)
        return result

    def _optimizer_stepped(self, *_: Any) -> None:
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


def _surround(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has `around(call, *args)` run in the place of a function, where `call()` is the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return around(lambda: original(*args, **kwargs), *args)

    setattr(owner, name, surrounded)
