"""What every adapter has: its settings, its figures, and error feedback that can be saved."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxcast.distributed.agreement import agree
from fxcast.distributed.ledger import Ledger
from fxcast.distributed.policy import Policy
from fxcast.distributed.transport import transport_for

STATE_VERSION = 1
WITHOUT_STATE = "It is safe to resume without it: one step's rounding error is then not fed back."


class Handle:
    """The compression of one model on one rank."""

    def __init__(self, policy: Policy, error_feedback: bool, rank: int, world_size: int) -> None:
        self.policy = policy
        # A 16-bit wire loses too little to be worth a residual as large as the gradients.
        self.error_feedback = error_feedback and policy.wire in ("e4m3", "e5m2")
        self.rank, self.world_size = rank, world_size
        self.ledger = Ledger()
        self.residuals: dict[str, Tensor] = {}

    def stats(self) -> dict[str, Any]:
        """Figures since the start, under "per_rank" and "global". This is not a collective."""
        own = self.ledger.figures()
        # Every rank contributes as much to each of an adapter's collectives.
        total = {name: own[name] * self.world_size for name in ("bytes_before", "bytes_after")}
        settings = {"wire": self.policy.wire, "error_feedback": self.error_feedback}
        place = {"rank": self.rank, "world_size": self.world_size}
        return {**settings, **place, "per_rank": own, "global": total}

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's error feedback. Every rank saves and loads its own."""
        residuals = {name: residual.clone() for name, residual in self.residuals.items()}
        # torch.distributed.checkpoint keeps one copy of each key, so the key names the rank.
        return {"version": STATE_VERSION, "world_size": self.world_size, self.key: residuals}

    def gather_state_dict(self) -> dict[str, Any]:
        """Every rank's error feedback, on rank 0's CPU, for a checkpoint that is one file.

        This is a collective. Ranks other than 0 get no feedback. Any rank can load the result.
        Once the process group is destroyed, it is `state_dict()`.
        """
        if not dist.is_initialized():
            return self.state_dict()
        parts: list[dict[str, Tensor]] = [{} for _ in range(self.world_size * (self.rank == 0))]
        for name, residual in self.residuals.items():
            copies = [torch.empty_like(residual) for _ in parts]
            dist.gather(residual, copies or None, dst=0)
            for part, copy in zip(parts, copies, strict=True):
                part[name] = copy.cpu()
        ranks = {_key(rank, self.world_size): part for rank, part in enumerate(parts)}
        return {"version": STATE_VERSION, "world_size": self.world_size, **ranks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores `state_dict()`. If that does not fit, raises ValueError and changes nothing."""
        saved = self._own_part(state)
        for name in sorted(saved.keys() ^ self.residuals.keys(), key=str):
            where = "the state" if name in saved else "this model"
            raise ValueError(
                f"the compression state is of another model, or of another wire or error_feedback "
                f"setting: only {where} has {name!r}. {WITHOUT_STATE}"
            )
        for name, residual in self.residuals.items():
            if not isinstance(saved[name], Tensor) or not saved[name].isfinite().all():
                raise ValueError(f"the compression state is damaged at {name!r}. {WITHOUT_STATE}")
            if saved[name].shape != residual.shape:
                raise ValueError(
                    f"the compression state is of another model: {name!r} has "
                    f"{saved[name].numel()} elements, not {residual.numel()}. {WITHOUT_STATE}"
                )
        for name, residual in self.residuals.items():
            residual.copy_(saved[name])

    def agree_with(self, group: dist.ProcessGroup, device: torch.device, **terms: object) -> None:
        """Checks once that the ranks of `group` are set up alike, for all later calls."""
        terms |= {**asdict(self.policy), "error_feedback": self.error_feedback}
        transport = transport_for(group, device)
        transport.submit(lambda: agree(transport, terms), []).wait()

    @property
    def key(self) -> str:
        """Where a state holds this rank's part."""
        return _key(self.rank, self.world_size)

    def _own_part(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(state, Mapping) or not {"version", "world_size"} <= state.keys():
            raise ValueError("this is not a compression state; pass what state_dict() returned")
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"the compression state has version {state['version']!r}, and this fxcast reads "
                f"version {STATE_VERSION}; upgrade fxcast"
            )
        if state["world_size"] != self.world_size:
            raise ValueError(
                f"the compression state was saved at world size {state['world_size']}, but the "
                f"world size is now {self.world_size}. {WITHOUT_STATE}"
            )
        own = state.get(self.key)
        if not isinstance(own, Mapping):
            others = ", ".join(key for key in map(str, state) if key.startswith("rank "))
            raise ValueError(
                f"this is {self.key}, but the compression state is of {others or 'no rank'}; "
                "save and load each rank's own"
            )
        return own


def _key(rank: int, world_size: int) -> str:
    return f"rank {rank} of {world_size}"
