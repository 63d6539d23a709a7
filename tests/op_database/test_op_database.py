"""A seeded sample of what `python -m tests.op_database` runs."""

import pytest
import torch

from tests.op_database import compare
from tests.op_database.cases import Case, cases

LISTED = ("nn.RNNCell", "nn.GRU")
"""docs/testing.md says how these differ. Each takes several compilations, in the long run."""


@pytest.mark.parametrize(("device", "count"), [("cpu", 10), ("cuda", 25)])
def test_no_failure_is_ours_alone(device, count):
    found = [case for case in cases(device, most=count) if not case.name.startswith(LISTED)]
    failures = {case.name: (case, compare.failure(case, device, "fxcast")) for case in found}
    failures = {name: pair for name, pair in failures.items() if pair[1]}
    assert len(found) >= count // 2
    assert len(failures) <= count // 5
    for name, (case, ours) in failures.items():
        assert compare.excuse(case, device), f"{name}: {ours}"


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_interpolate_meets_cudas_rules(mode, dtype):
    x, how = torch.randn(1, 2, 4, 4, dtype=dtype), {"scale_factor": 2, "mode": mode}
    case = Case("interpolate", torch.nn.functional.interpolate, (x,), how)
    assert compare.failure(case, "cuda", "fxcast") is None


@pytest.mark.parametrize(
    ("device", "wrong", "said"),
    [
        ("cpu", lambda y: y.float(), "is torch.float32"),
        ("cuda", lambda y: y.float(), "is torch.float32"),
        ("cpu", lambda y: y * 1.05, "result 0 has a relative error"),
        ("cpu", lambda y: 2 * y - y.detach(), "result 1 has a relative error"),
    ],
    ids=["dtype", "fake dtype", "value", "gradient"],
)
def test_a_wrong_backend_is_caught(device, wrong, said, monkeypatch):
    def backend(module, inputs):
        return lambda *args: list(map(wrong, module(*args)))

    monkeypatch.setitem(compare.BACKENDS[device], "wrong", backend)
    case = Case("mm", torch.mm, tuple(torch.randn(2, 4, 4)), {})
    assert said in compare.failure(case, device, "wrong")


def test_a_less_precise_result_has_no_excuse(monkeypatch):
    def exact(module, inputs):
        return module

    def wrong(module, inputs):
        return lambda *args: [1.05 * one for one in module(*args)]

    backends = {"fxcast": wrong, "strict": exact, "Inductor": exact}
    monkeypatch.setitem(compare.BACKENDS, "cpu", backends)
    assert not compare.excuse(Case("mm", torch.mm, tuple(torch.randn(2, 4, 4)), {}), "cpu")
