import copy
from unittest import mock

import pytest
import torch
from torch import nn

import fxcast
from fxcast.codegen.cpu import packed
from fxcast.codegen.products.hardware import AMX_CPU
from fxcast.observer import Observer
from fxcast.passes.weights.store import STORE
from tests.eager import amp
from tests.mutants import Mutant
from tests.tracing import interpreting


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(70, 40), nn.Linear(70, 40)

    def forward(self, x):
        return self.first(x) * self.second(x)


class Run:
    def __init__(self, model, **settings):
        backend = interpreting(
            Observer(), matmul="int8", matmul_min_size=0, cpu=AMX_CPU, **settings
        )
        self.model, self.compiled = model, torch.compile(model, backend=backend)
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def micro_batch(self, x):
        """Gives its input's gradient, and how many matrices it has packed."""
        x = x.clone().requires_grad_()
        with mock.patch.object(packed, "empty_operand", wraps=packed.empty_operand) as packing:
            with amp():
                y = self.compiled(x)
            y.sum().backward()
        return x.grad, sum(set(one.args[0].shape) == {70, 40} for one in packing.call_args_list)

    def steps(self, count, micro_batches):
        for _ in range(count):
            packed = [self.micro_batch(torch.randn(13, 70))[1] for _ in range(micro_batches)]
            self.optimizer.step()
        return packed


def test_a_weight_is_packed_once_in_each_step_for_each_layout():
    assert Run(Siblings()).steps(3, micro_batches=3) == [4, 0, 0]


def test_without_accumulation_nothing_is_kept():
    run = Run(Siblings())
    run.steps(3, micro_batches=1)
    kinds = [("pack", transposed, False, (True,) * 3) for transposed in (False, True)]
    copies = [STORE.copy_of([run.model.first.weight], kind) for kind in kinds]
    assert all(one.stamp and not one.tensors for one in copies)


def through_numpy(model):
    model.array[3] = 5
    fxcast.refresh(model)


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.first.weight.data.neg_(),
        lambda model: model.second.weight.data[:, :9].mul_(100),
        through_numpy,
    ],
    ids=["own", "sibling", "numpy"],
)
def test_a_write_between_micro_batches_is_seen(write):
    run, x = Run(Siblings()), torch.randn(13, 70)
    run.model.array = run.model.first.weight.detach().numpy()
    run.steps(3, micro_batches=2)
    run.micro_batch(x)
    write(run.model)
    got, _ = run.micro_batch(x)
    want, _ = Run(copy.deepcopy(run.model), disable=["repacking"]).micro_batch(x)
    assert torch.equal(got, want)


MUTANTS = [
    Mutant(
        "repacking",
        "a sibling's new factors are missed",
        "(factors is None or torch.equal(factors, copy.tensors[2]))",
        "True",
    )
]
