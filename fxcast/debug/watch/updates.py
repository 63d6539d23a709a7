"""What an optimizer's step did to each parameter, however the step is implemented."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxcast.codegen.formats import dtype_name
from fxcast.debug import compat
from fxcast.debug.run.training import Training
from fxcast.debug.watch.call import floats
from fxcast.debug.watch.events import FROM_A_PEER, Event, Events, Finding
from fxcast.debug.watch.ranges import finite_extremes, is_finite, sample
from fxcast.debug.watch.sites import Sites
from fxcast.debug.watch.taints import Taints
from fxcast.module_tree import parameter_names

# The shares of a parameter's entries from which a loss is reported.
_MOST_LOST_UPDATES, _MOST_LOST_STATE = 0.5, 0.1


class Updates:
    def __init__(self, events: Events, taints: Taints, sites: Sites, training: Training) -> None:
        self._events, self._taints, self._sites, self._training = events, taints, sites, training
        self._before: dict[int, Tensor] = {}
        self._names: dict[int, str] = {}
        self._tallies: dict[int, Counter[str]] = defaultdict(Counter)
        self._lost: dict[int, Event] = {}

    def before(self, optimizer: Optimizer) -> None:
        self._before = {
            id(parameter): sample(weight)
            for _, parameter, weight in _weights(optimizer)
            if weight.itemsize < 4
        }

    def after(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "found_inf", 0):  # a fused step that GradScaler has had skipped
            return
        for group, parameter, weight in _weights(optimizer):
            gradients = _gradients(parameter)
            if not is_finite(weight):
                self._blame(optimizer, group, parameter, gradients)
            elif gradients and id(parameter) in self._before and group.get("lr", 1):
                has_gradient = sample(gradients[0]) != 0
                self._check_state(optimizer, group, parameter, has_gradient)
                self._count_lost(optimizer, parameter, has_gradient)

    def finish(self) -> None:
        for key, event in self._lost.items():
            if (
                share := self._tallies[key]["lost"] / self._tallies[key]["all"]
            ) > _MOST_LOST_UPDATES:
                event.made = f"no change for {share:.0%} of the updates"
                self._events.file(event, Finding.WARNING)

    def _blame(
        self,
        optimizer: Optimizer,
        group: dict[str, Any],
        parameter: Tensor,
        gradients: list[Tensor],
    ) -> None:
        weight = compat.local(parameter)
        bad = [one for one in gradients if not is_finite(one)]
        event = next(filter(None, map(self._taints.event_of, [weight, *bad])), None)
        if event is None:
            if bad:
                kind = FROM_A_PEER if _has_peers() else "bad input"
            elif _eps_vanishes(group, weight):
                kind = "eps rounds to 0 in fp16"
            else:
                kind = "update overflow"
            made = "nan" if weight.isnan().any() else "inf"
            event = self._event(kind, optimizer, parameter, made)
        if event.kind != "constant":
            self._events.convict(event, "a weight")
        self._taints.put(weight, event, event.site._replace(phase="optimizer"), is_used=True)

    def _check_state(
        self, optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, has_gradient: Tensor
    ) -> None:
        for name, state in optimizer.state.get(parameter, {}).items():
            if not isinstance(state, Tensor) or state.shape != parameter.shape:
                continue
            # Only fp16 has less range than the squares of its gradients need.
            if state.dtype != torch.float16 or not state.dim():
                continue
            values = sample(compat.local(state))[has_gradient]
            if not values.isfinite().all():
                event = self._event("state overflows", optimizer, parameter, f"inf for {name}")
                self._events.file(event, Finding.WARNING)
            elif (share := float((values == 0).float().mean())) > _MOST_LOST_STATE:
                kind, made, finding = (
                    "state underflows",
                    f"0 for {share:.0%} of {name}",
                    Finding.WARNING,
                )
                # A fused step holds eps in fp32. It stays finite, but divides by next to nothing.
                if _eps_vanishes(group, state):
                    kind, finding = "eps rounds to 0 in fp16", Finding.FAULT
                    made += ", so later updates are divided by almost nothing"
                self._events.file(self._event(kind, optimizer, parameter, made), finding)

    def _count_lost(self, optimizer: Optimizer, parameter: Tensor, has_gradient: Tensor) -> None:
        is_same = sample(compat.local(parameter)) == self._before[id(parameter)]
        lost = int((is_same & has_gradient).sum())
        self._tallies[id(parameter)].update(lost=lost, all=int(has_gradient.sum()))
        if lost and id(parameter) not in self._lost:
            self._lost[id(parameter)] = self._event("updates round away", optimizer, parameter, "")

    def _event(self, kind: str, optimizer: Optimizer, parameter: Tensor, made: str) -> Event:
        if id(parameter) not in self._names:
            self._names |= parameter_names()
        name = self._names.setdefault(
            id(parameter), f"a parameter of shape {list(parameter.shape)}"
        )
        site = self._sites.current()._replace(module=name.rpartition(".")[0], phase="optimizer")
        gradients = _gradients(parameter)
        seen = finite_extremes(list(map(sample, gradients)))
        op, dtype = type(optimizer).__name__, dtype_name(parameter.dtype)
        return Event(kind, op, dtype, site, self._training.steps, seen, made, name)


def _weights(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
    """Each parameter with its group and its values on this rank."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            yield from ((group, parameter, one) for one in floats(compat.local(parameter)))


def _gradients(parameter: Tensor) -> list[Tensor]:
    return [] if parameter.grad is None else floats(compat.local(parameter.grad))


def _eps_vanishes(group: dict[str, Any], like: Tensor) -> bool:
    eps = group.get("eps")
    is_fp16 = like.dtype == torch.float16
    return is_fp16 and isinstance(eps, float) and not torch.tensor(eps, dtype=like.dtype)


def _has_peers() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
