"""A process group whose reductions are compressed, for libraries that have no hook for them."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from fxcast.codegen.policy import factor_of
from fxcast.distributed import algorithms
from fxcast.distributed.algorithms import Feedback
from fxcast.distributed.channel import Work, channel_for
from fxcast.distributed.handle import Handle


class CompressingGroup:
    """Passes for `group` in torch.distributed's functions, which look a group up by equality."""

    def __init__(
        self, handle: Handle, group: dist.ProcessGroup, feedback: Feedback | None = None
    ) -> None:
        self.handle, self.group, self.feedback = handle, group, feedback

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "group"), name)

    def __eq__(self, other: object) -> bool:
        return self.group == (other.group if isinstance(other, CompressingGroup) else other)

    def __hash__(self) -> int:
        return hash(self.group)

    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:
        return self._compressed(tensors, options.reduceOp) or self.group.allreduce(tensors, options)

    def reduce(self, tensors: list[Tensor], options: Any) -> Any:
        """Leaves the result on every rank. What the others hold after a reduce is unspecified."""
        return self._compressed(tensors, options.reduceOp) or self.group.reduce(tensors, options)

    def _compressed(self, tensors: list[Tensor], op: object) -> Work | None:
        values, ranks = tensors[0].view(-1), self.group.size()
        codec = self.handle.policy.choose(values.dtype, len(values), ranks, op)
        self.handle.ledger.count("all_reduce", ranks, values, codec)
        if isinstance(codec, str):
            return None
        channel, factor = channel_for(self.group, values.device), factor_of(op, ranks) or 1.0
        fits = self.feedback is not None and len(self.feedback.sent) == len(values)
        gradients = [(values, self.feedback if fits else None)]
        return Work(
            channel.submit(
                lambda: algorithms.all_reduce(channel, codec, gradients, factor), tensors
            )
        )
