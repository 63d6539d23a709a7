"""The ways to run a model that the benchmarks compare."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

from bench.workloads import Workload


@dataclass(frozen=True)
class Contender:
    backend: str | None
    options: dict[str, Any] = field(default_factory=dict)
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Config that Dynamo or AOTAutograd reads, which `options` does not reach."""
    trains: bool = True
    autocasts: bool = True

    def stepper(
        self, workload: Workload, device: str, dtype: torch.dtype = torch.bfloat16
    ) -> Callable[[], Tensor]:
        model = workload.model
        call = (
            torch.compile(model, backend=self.backend, options=self.options)
            if self.backend
            else model
        )

        def step() -> Tensor:
            with (
                self.setting(),
                torch.set_grad_enabled(workload.trains),
                torch.autocast(device, dtype=dtype, enabled=self.autocasts),
            ):
                return workload.step(call)

        return step


CONTENDERS = {
    "fxcast": Contender("fxcast"),
    "no reuse": Contender("fxcast", {"disable": ["reuse"]}, trains=False),
    "int8": Contender("fxcast", {"matmul": "int8"}),
    "eager": Contender(None),
    "eager fp32": Contender(None, autocasts=False),
    "Inductor": Contender("inductor"),
    "faithful": Contender(
        "inductor",
        {"emulate_precision_casts": True},
        lambda: torch._functorch.config.patch(backward_pass_autocast="off"),
    ),
    "frozen": Contender(
        "inductor",
        {"freezing": True},
        lambda: torch._inductor.config.patch(freezing=True),
        trains=False,
    ),
}
