"""Compressed gradients for DistributedDataParallel, as a communication hook.

DDP regroups its buckets in the first steps, and again after a resume. So nothing here depends on
the bucket: each parameter has its own blocks, owners and error feedback, and the size of the whole
model decides on compression.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fxcast.codegen.codec import DEFAULT_MIN_BYTES, Codec, share_of
from fxcast.codegen.policy import Policy
from fxcast.distributed import algorithms, compat
from fxcast.distributed.agreement import gather
from fxcast.distributed.algorithms import Feedback
from fxcast.distributed.channel import Work, channel_for
from fxcast.distributed.handle import Handle


class HookState(Handle):
    """The state for `model.register_comm_hook(state, compress_hook)`. Every rank must make one."""

    def __init__(
        self,
        model: nn.Module,
        wire: str | None = "e4m3",
        *,
        error_feedback: bool = True,
        wire_min_bytes: int = DEFAULT_MIN_BYTES,
    ) -> None:
        model = compat.uncompiled(model)
        if not isinstance(model, DistributedDataParallel):
            raise TypeError(f"expected a DistributedDataParallel, not {type(model).__name__}")
        compat.require_bucket_hooks(model)
        self.model = model
        policy = Policy(wire, wire_min_bytes)
        members = dist.get_process_group_ranks(self.group)
        super().__init__(policy, error_feedback, self.group.rank(), self.group.size(), members)

        # The names are the same whether or not the model, or a part of it, is compiled.
        parameters = {
            name.replace("_orig_mod.", ""): parameter
            for name, parameter in model.module.named_parameters()
            if parameter.requires_grad
        }
        self._size = sum(parameter.numel() for parameter in parameters.values())
        self._feedback: dict[Tensor, Feedback] = {}
        self.agree_with(self.group, model.device, adapter="DDP")
        for name, parameter in parameters.items():
            if self.error_feedback and isinstance(self.choose(parameter.dtype), Codec):
                feedback = Feedback.zeros(parameter.numel(), parameter.device, self.world_size)
                self._feedback[parameter] = feedback
                self.residuals |= {f"{name}/sent": feedback.sent, f"{name}/summed": feedback.summed}

    @property
    def group(self) -> dist.ProcessGroup:
        """Not kept here: DDP copies and pickles its hook's state, and a group allows neither."""
        group: dist.ProcessGroup = self.model.process_group
        return group

    def choose(self, dtype: torch.dtype) -> Codec | str:
        return self.policy.choose(dtype, self._size, self.world_size)

    def gradients_in(self, bucket: compat.GradBucket) -> list[tuple[Tensor, Feedback | None]]:
        """Each parameter's flat stretch of the bucket, with its error feedback."""
        buffer = bucket.buffer()
        return [
            (buffer.as_strided([view.numel()], [1], view.storage_offset()), self._feedback.get(one))
            for one, view in zip(bucket.parameters(), bucket.gradients(), strict=True)
        ]


# DDP compares these annotations with the classes themselves, so they may not be strings.
def compress_hook(state: HookState, bucket: compat.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages one bucket of gradients over the ranks."""
    buffer = bucket.buffer()
    channel = channel_for(state.group, buffer.device)
    # A bucket of complex gradients has a real buffer, and `gradients()` covers only half of it.
    dtype = next((one.dtype for one in bucket.parameters() if one.is_complex()), buffer.dtype)
    codec = "a sparse gradient" if buffer.is_sparse else state.choose(dtype)
    ranks = state.world_size
    if compat.averages_over_active_ranks(state.model):
        flags: list[list[int]] = []
        active = [compat.is_in_backward()]  # a rank that has joined calls the hook outside one
        channel.submit(lambda: flags.extend(gather(channel, active)), []).wait()
        ranks = sum(flag for (flag,) in flags)

    if isinstance(codec, str):
        state.ledger.count_skipped(buffer, codec)
        work = dist.all_reduce(buffer.div_(ranks), group=state.group, async_op=True)
    else:
        gradients = state.gradients_in(bucket)
        shares = (share_of(len(gradient), channel.size) for gradient, _ in gradients)
        encoded_bytes = channel.size * sum(map(codec.row_bytes, shares))

        def job() -> None:
            state.ledger.count_compressed("all_reduce", channel.size, buffer, codec, encoded_bytes)
            algorithms.all_reduce(channel, codec, gradients, 1 / ranks)

        work = Work(channel.submit(job, [buffer]))
    result: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.wait()[0])
    return result
