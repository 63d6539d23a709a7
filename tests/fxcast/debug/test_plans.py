"""The plans that `numerics --plan` and `tune` write."""

import json
import runpy

import pytest
import torch

from fxcast import shrink
from fxcast.plan_file import plan_for, read_plan
from tests.eager import FP16, amp
from tests.fxcast.debug.command import fxcast
from tests.tracing import GraphRecord, interpreting

OVERFLOWS = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 8)
        self.calm, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.up.weight.data = torch.full((8, 8), gain)
        self.down.weight.data *= 1e-3

    def forward(self, x):
        harmless = (self.calm(x) * 3e4 * 3e4).clamp(-1, 1)
        return self.norm(x + harmless + self.down(self.drop(self.up(x.abs()))))

def make():
    torch.manual_seed(0)
    return nn.Sequential(Block(3e4), Block(1.0), Block(3e4)), torch.randn(16, 8)
"""


def test_the_plan_follows_a_value_and_finds_the_overflow_behind_it(tmp_path):
    (tmp_path / "net.py").write_text(OVERFLOWS)
    script = "import net, torch\nm, x = net.make()\nwith torch.autocast('cpu', torch.half): m(x)"
    (tmp_path / "run.py").write_text(script)
    done = fxcast(tmp_path, "numerics", "--plan", "plan.json", "run.py")
    assert done.stdout.endswith("options={'precision': 'plan.json'})\n"), done.stderr
    plan = read_plan(tmp_path / "plan.json")
    assert plan == tuple((f"{at}.{name}", "fp32") for at in "02" for name in ("down", "drop", "up"))

    def is_finite(plan):
        model, x = runpy.run_path(str(tmp_path / "net.py"))["make"]()
        torch.compiler.reset()
        with amp(FP16), torch.no_grad():
            backend = interpreting(GraphRecord(), precision=plan)
            return torch.compile(model, backend=backend)(x).isfinite().all()

    assert is_finite(plan)
    assert not is_finite(plan[:3])


# The analysis takes this overflow for a mask's, and the next layer's cast overflows too.
LIKE_A_MASK = """
import torch
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        return x * x.abs()

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.out = Gate(), nn.Linear(2, 2)
        self.out.weight.data.fill_(1e-5)

    def forward(self, x):
        return self.out(self.gate(x))

model = nn.Sequential(Block(), nn.Linear(2, 2))
with torch.autocast("cpu", torch.half):
    model(torch.tensor([[-2e4, 1.0]]).half())
"""


def test_a_plan_is_widened_until_a_rerun_is_clean(tmp_path):
    (tmp_path / "run.py").write_text(LIKE_A_MASK)
    done = fxcast(tmp_path, "numerics", "--json", "--plan", "plan.json", "run.py")
    assert json.loads(done.stdout)["plan"]["uncured"] == [], done.stderr
    assert read_plan(tmp_path / "plan.json") == (("0", "fp32"),)


def test_a_plan_gives_the_insides_of_a_module_their_own_format():
    others = dict.fromkeys(("", "a", "a.b", "a.b.c", "a.b.d", "ab"), "fp16")
    plan = plan_for({"a.b.c": "fp32", "a": "fp32"}, others)
    assert list(plan.items()) == [("a", "fp32"), ("a.b", "fp16"), ("a.b.c", "fp32")]


# Two inputs of `touchy` cancel, and are so large that the others lose their bits in int8.
TUNED = """
import copy, sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.touchy, self.last = (nn.Linear(768, 768) for _ in range(3))
        self.drop = nn.Dropout(0.1)
        self.touchy.weight.data[:, 0] = -self.touchy.weight.data[:, 1]

    def forward(self, x):
        x = self.drop(self.first(x)).clone()
        x[:, :2] = 1e3
        return self.last(self.touchy(x).relu_())

torch.manual_seed(0)
model, mode = Net(), sys.argv[-1]
teacher = copy.deepcopy(model).eval()
optimizer = torch.optim.SGD(model.parameters(), 1e9)
for step in range(10**6):
    x = torch.randn(2048, 768)  # enough rows for int8 to gain on any CPU
    labels = torch.from_numpy(teacher(x).detach().numpy())
    with torch.autocast("cpu", enabled=mode != "fp32"), torch.inference_mode(mode == "eval"):
        loss = nn.functional.mse_loss(torch.compile(model)(x).float(), labels)
    if mode != "eval":
        loss.backward()
        optimizer.step()
"""


QUICKLY = "--batches", 2, "--no-timing"


@pytest.fixture
def home(tmp_path):
    (tmp_path / "train.py").write_text(TUNED)
    return tmp_path


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_tune_leaves_out_the_sensitive_module(home, mode):
    done = fxcast(home, "tune", "--json", *QUICKLY, "--format", "INT8", "train.py", mode)
    assert done.status == 0, done.stderr
    data = json.loads(done.stdout)
    assert (
        data["precision"]
        == dict(read_plan(home / "plan.json"))
        == {"first": "int8", "last": "int8"}
    )
    assert 0 < abs(data["increase"]) + data["margin"] < 0.005
    assert max(data["modules"], key=lambda one: one["sensitivity"])["module"] == "touchy"
    assert "recorded batch 2 of 2" in done.stderr


SERVED = """
import torch
from torch import nn

def make():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)))
    x = torch.randn(512, 256)
    x[:, ::32], model[0].weight.data[:, ::32] = 0, 1  # these set each block's scale
    return model, x, torch.tensor(model(x).tolist()) + 0.2 * torch.randn(512, 256)

model, x, wanted = make()
with torch.no_grad():
    nn.functional.mse_loss(model(x).float(), wanted)
"""


@pytest.mark.parametrize("timing", ["--no-timing", "--timing"])
@pytest.mark.quick(timing=["--no-timing"])
def test_tune_gives_each_weight_the_fewest_bits_that_the_budget_allows(tmp_path, timing):
    (tmp_path / "run.py").write_text(SERVED)
    budget = "--max-loss-increase", "2%"
    done = fxcast(tmp_path, "tune", "--weights", "--json", *budget, timing, "run.py")
    data = json.loads(done.stdout)
    assert data["precision"] == {"0": "int8", "1": "int4", "2": "int4"}
    assert data["weights"] == {"bytes_before": 6 << 16, "bytes_after": (1 + 2 * 18 / 32) * 2**16}
    assert data["speed"]["speedup"] > 0 if timing == "--timing" else data["speed"] is None
    model, x, wanted = runpy.run_path(str(tmp_path / "run.py"))["make"]()
    before = (model(x) - wanted).square().mean()
    shrink(model, "int8", precision=tmp_path / "plan.json")
    increase = (model(x) - wanted).square().mean().item() / before.item() - 1
    assert increase == pytest.approx(data["increase"], abs=0.001)


def test_a_larger_budget_takes_more(home):
    (home / "plan.json").write_text('{"first": "bf16"}')
    done = fxcast(home, "tune", "--max-loss-increase", "9000 %", *QUICKLY, "train.py")
    assert "100% of the matrix work" in done.stdout
    assert len(read_plan(home / "plan.json")) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "--max-loss-increase", "0.5", "train.py"], "a percentage such as 0.5%"),
        (["tune", "--format", "int4", "train.py"], "choose from 'e4m3', 'int8'"),
        (["tune", "--weights", "--format", "int8", "train.py"], "leave --format out"),
        (["tune", "-o", "train.py", "train.py"], "train.py is not a plan"),
        (["numerics", "--plan", "no/plan.json", "train.py"], "a folder that exists"),
        (["tune", "--batches", 1, "train.py", "fp32"], "run the model under autocast"),
        (["tune", "-m", "fxcast.versions"], "computed no loss"),
    ],
)
def test_bad_input_gets_its_fix_and_no_plan(home, arguments, message):
    done = fxcast(home, *arguments)
    assert (done.status, done.stdout) == (2, "")
    assert message in done.stderr
    assert (home / "train.py").read_text() == TUNED
    assert not (home / "plan.json").exists()
