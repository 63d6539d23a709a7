"""Has the compiled forward of a Trainer's step give only the loss, so that it makes no logits."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel, Trainer

from fxcast import compat


def take_only_the_loss(trainer: Trainer) -> None:
    """Unless code of the user's may read the other results."""
    compute_loss = trainer.compute_loss
    if getattr(compute_loss, "__func__", None) is not Trainer.compute_loss:
        return

    @functools.wraps(compute_loss)
    def computing(
        model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        bare: Any = trainer.model
        has_readers = return_outputs or trainer.compute_loss_func or trainer.label_smoother
        if has_readers or compat.has_forward_hooks(bare) or not compat.is_compiled(bare):
            return compute_loss(model, inputs, return_outputs, *args, **kwargs)
        own = vars(bare).get("forward")  # Accelerate's, for mixed precision
        bare.forward = _giving_the_loss(bare, bare.forward)
        try:
            return compute_loss(model, inputs, return_outputs, *args, **kwargs)
        finally:
            del bare.forward
            if own:
                bare.forward = own

    trainer.compute_loss = computing  # type: ignore[method-assign]


def avoid_graph_breaks(model: nn.Module) -> None:
    """After a break each function returns its own results, and so the logits."""
    compat.drop_idle_input_hooks(model)
    for module in model.modules():
        # As GPT-2's. transformers takes this loss then too, but logs that from inside the forward.
        if isinstance(module, PreTrainedModel) and getattr(module, "loss_type", "") is None:
            module.loss_type = "ForCausalLM"


def _giving_the_loss(model: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def only_loss(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        results = forward(*args, **kwargs)
        has_a_loss = isinstance(results, dict) and "loss" in results
        return {"loss": results["loss"]} if has_a_loss else results

    # As a method, so that "precision" finds the model in the frame that is compiled.
    return only_loss.__get__(model)  # type: ignore[no-any-return]
