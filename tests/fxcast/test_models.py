"""Some of the zoo, in small configurations. `python -m bench.zoo` runs all of it, pretrained."""

import pytest
import torch

from bench import zoo
from bench.architectures import ARCHITECTURES, Size
from bench.models import MOST_ERROR
from tests.eager import BF16, FP16


@pytest.mark.parametrize(
    ("name", "task", "dtype"),
    [("llama", "inference", BF16), ("bert", "training", FP16), ("resnet", "training", BF16)],
)
@pytest.mark.quick(name=["llama"])
def test_a_model_is_as_accurate_as_under_eager_autocast(name, task, dtype):
    if name == "resnet":
        pytest.importorskip("timm", reason="timm needs torchvision, which this torch lacks")
    architecture = ARCHITECTURES[name](Size(small=True, layers=1))
    result = zoo.compare(architecture, task, dtype, compilers=["fxcast"], timed=False)
    assert result.errors["fxcast"] <= MOST_ERROR * result.errors["eager"]
    assert not result.breaks["fxcast"]
    assert result.casts["in fxcast kernels"] >= 5


def test_each_miss_is_named():
    good = zoo.Result(
        errors={"eager": 1.0, "fxcast": 1.2, "Inductor": 9.0},
        breaks={"fxcast": {"a"}, "Inductor": {"a", "b"}},
        step_seconds={"fxcast": 1.0, "Inductor": 1.0},
    )
    assert good.misses() == []
    good.errors["fxcast"], good.breaks["fxcast"], good.step_seconds["fxcast"] = (
        torch.nan,
        {"c"},
        1.1,
    )
    assert good.misses() == ["less accurate", "more breaks", "slower"]
