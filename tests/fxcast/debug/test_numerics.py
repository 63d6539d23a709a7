import json
import re
from pathlib import Path

import pytest
import torch

from fxcast.debug import compat
from fxcast.debug.run.training import Training
from fxcast.debug.watch.monitor import Monitor
from tests.fxcast.debug.command import fxcast, line_of, under_torchrun

PLANTED = Path(__file__).with_name("planted.py")
SATURATES = bool(torch.tensor(1e4).to(torch.float8_e4m3fn).float().isfinite())
FAULTS = {
    "scores": ("overflow", "blocks.0.attention, step 0", "forward"),
    "gradient": ("gradient overflow", "step 0", "backward"),
    "unscaled": ("gradient underflow", "step 0", "backward"),
    "constant": ("constant overflow", "blocks.0.attention, step 0", "forward"),
    "cast": ("cast overflow", "blocks.0, step 0", "forward"),
    "fp8": ("saturation" if SATURATES else "cast overflow", "blocks.0, step 0", "forward"),
    "row": ("masked row", "blocks.0.attention, step 0", "forward"),
    "tiny": ("underflow", "blocks.0.norm, step 0", "forward"),
    "log": ("invalid operation", "step 0", "forward"),
    "root": ("invalid operation", "step 0", "backward"),
    "data": ("bad input", "stem, step 2", "forward"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_first(fault):
    kind, rest, phase = FAULTS[fault]
    done = fxcast(PLANTED.parent, "numerics", "--fail", "--steps", 4, PLANTED.name, fault)
    first, code, detail, fix = done.stdout.split("\n")[:4]
    assert first.startswith(f"First fault: {kind} at {line_of(PLANTED, f'blame: {fault}')}")
    assert first.endswith(rest)
    assert code.endswith(f"# blame: {fault}")
    assert detail.startswith(f"  In the {phase}, ")
    assert fix.startswith("  Fix: ")
    assert done.status == 1


def test_a_mask_and_skipped_steps_are_not_faults():
    done = fxcast(
        PLANTED.parent, "numerics", "--json", "--fail", "--steps", 12, PLANTED.name, "none"
    )
    data = json.loads(done.stdout)
    assert (done.status, data["faults"], data["steps"]) == (0, [], 12)
    assert data["masks"][0]["source"].endswith(line_of(PLANTED, "# the mask"))
    assert data["skipped_steps"][0]["skipped_steps"][0] == 0
    assert 1e-4 < data["errors"][0]["error"] < 1e-2


ONE_RANK_OVERFLOWS = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 1024)
with torch.autocast("cpu", torch.float16):
    loss = model(torch.ones(2, 4)).float().sum() * (1000 if dist.get_rank() else 1)
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
dist.barrier()
dist.destroy_process_group()
"""


def test_a_step_skipped_for_another_ranks_overflow_is_no_fault(tmp_path):
    (tmp_path / "ranks.py").write_text(ONE_RANK_OVERFLOWS)
    data = json.loads(under_torchrun(tmp_path, "numerics", "--json", "--fail", "ranks.py"))
    assert data["faults"] == []
    assert data["skipped_steps"][0]["skipped_steps"] == [0]


FUSED = """
import torch

def hidden(x):
    y = x * 4  # hidden
    return y / 4

def reached(x):
    return x * 1.0002 * 1.0002 * 4  # reached

norm = torch.nn.BatchNorm1d(2)
torch.compile(norm)(torch.ones(3, 2))
print("mean", round(norm.running_mean[0].item(), 4))
torch.compile(hidden)(torch.tensor([3e4]).half())
torch.compile(reached)(torch.tensor([16376.0]).half())
"""


def test_overflows_that_fusion_hides_or_adds_are_reported_as_such(tmp_path):
    (script := tmp_path / "fused.py").write_text(FUSED)
    done = fxcast(tmp_path, "numerics", "--json", script.name)
    hidden, reached = json.loads(done.stdout)["faults"]
    assert hidden["source"].endswith(line_of(script, "# hidden"))
    assert hidden["fusion"].startswith("Eager hits this")
    assert reached["source"].endswith(line_of(script, "# reached"))
    assert reached["fusion"].startswith("Only the compiled graph")
    assert "mean 0.1\n" in done.stderr  # the second run of each graph leaves no trace


EFFECTS = """
import json, torch, torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
seen = {"custom op": 0, "saved": 0}

weight = torch.nn.Parameter(torch.zeros(2, 2))
weight.grad = torch.ones(2, 2)
torch.compile(torch.optim.Adam([weight], lr=1.0, foreach=True).step)()
seen["adam"] = round(weight[0, 0].item(), 3)

@torch.compile(fullgraph=True)
def write(data, listed, out, whole, part):
    data.data.add_(1)
    torch._foreach_add_([listed], 1)
    torch.add(out, 1, out=out)
    whole.add_(1)
    return part * torch.rand(2, 2)

tensors = [torch.zeros(2, 2) for _ in range(4)]
torch.manual_seed(0)
for _ in range(2):
    write(*tensors, tensors[-1].T)
seen["writes"] = [one[0, 0].item() for one in tensors]
seen["next draw"] = torch.rand(()).item()

@torch.library.custom_op("demo::count", mutates_args=["x"])
def count(x: torch.Tensor) -> None:
    seen["custom op"] += 1
    x.add_(1)

x = torch.zeros(2, 2)
counting = torch.compile(lambda x: count(x))
counting(x), counting(x)
seen["custom op's write"] = x[0, 0].item()

before = dist.group.WORLD._get_sequence_number_for_group()
torch.compile(lambda x: dist.all_reduce(x), fullgraph=True)(x)
seen["collectives"] = dist.group.WORLD._get_sequence_number_for_group() - before

def pack(tensor):
    seen["saved"] += 1
    return tensor

with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
    torch.compile(lambda x: x.sin())(weight)

region = torch.autocast("cpu")

@torch.compile
def enter(x):
    y = x @ x
    torch.set_grad_enabled(False)
    region.__enter__()
    return y

y = enter(weight)
seen["before the modes"] = [str(y.dtype), y.requires_grad]
seen["modes"] = [torch.is_grad_enabled(), torch.autocast_increment_nesting() - 1]
with open("seen.json", "w") as file:
    json.dump(seen, file)
"""


def test_no_write_or_side_effect_happens_twice(tmp_path):
    (tmp_path / "effects.py").write_text(EFFECTS)
    done = fxcast(tmp_path, "numerics", "effects.py", environment={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.status == 0, done.stderr
    generator = torch.Generator().manual_seed(0)
    draws = [torch.rand(shape, generator=generator) for shape in [(2, 2), (2, 2), ()]]
    assert json.loads((tmp_path / "seen.json").read_text()) == {
        "adam": -1,
        "writes": [2, 2, 2, 2],
        "next draw": draws[-1].item(),
        "custom op": 2,
        "custom op's write": 2,
        "collectives": 1,
        "saved": 1,
        "before the modes": ["torch.float32", True],
        "modes": [False, 1],
    }
    reasons = re.findall(r"not run twice, since it calls (\w+)", done.stderr)
    assert reasons == ["demo", "_c10d_functional"]


def test_a_casts_headroom_and_flushed_share():
    monitor, x = Monitor(Training(None)), torch.tensor([6550.4, 1.0, 1e-9, -1e-9, 0.0])
    with compat.OpWatcher(monitor.watch):
        x.half()
    (cast,) = monitor.to_dict()["casts"]
    assert (round(cast["headroom"], 2), cast["flushed"]) == (10, 0.5)
    assert cast["histogram"] == {"-30": 2, "0": 1, "12": 1}


def test_the_masks_of_a_deep_model_do_not_crowd_out_a_fault():
    monitor, x = Monitor(Training(None)), torch.arange(4.0).view(2, 2)
    layer = "x.masked_fill(torch.eye(2) > 0, -torch.inf).softmax(0)\n"
    with compat.OpWatcher(monitor.watch):
        exec(compile(layer * 300 + "(x * 1e5).half()", "deep.py", "exec"), {"torch": torch, "x": x})
    found = monitor.to_dict()
    assert len(found["masks"]) == 300
    assert [(one["kind"], one["source"]) for one in found["faults"]] == [
        ("cast overflow", "deep.py:301")
    ]


def test_memory_does_not_grow_with_steps(monkeypatch):
    monkeypatch.setattr("fxcast.debug.watch.sites._REMEMBERED_NODES", 50)
    monitor, weight = Monitor(Training(None)), torch.ones(4, 4, requires_grad=True)

    def sizes_after(steps):
        with compat.OpWatcher(monitor.watch):
            for _ in range(steps):
                (weight.half() * 1e5).sum().backward()
        kept = monitor._sites._of_nodes, monitor._taints, monitor._casts, monitor._errors
        return [*map(len, kept), len(monitor.to_dict()["faults"])]

    assert sizes_after(30) == sizes_after(200)
