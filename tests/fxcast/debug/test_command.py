"""How the command treats programs, folders and bad input."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline

import fxcast as library
from fxcast import testing
from fxcast.debug.record.folder import read_dump
from tests.eager import amp, fxcast_compile
from tests.fxcast.debug.command import fxcast, line_of

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        x = self.first(x).relu()  # first
        with torch.autocast("cpu", enabled=False):  # island
            return self.last(x.float()).softmax(-1)

def make():
    return Net(), (torch.ones(4, 8),)
"""

TRAIN = """
import sys, torch
from model import make

print("argv", sys.argv[1:], "stdin", sys.stdin.read())
net, inputs = make()
compiled, optimizer = torch.compile(net, backend="eager"), torch.optim.SGD(net.parameters(), 0.1)
for step in range(1000):
    with torch.autocast("cpu", torch.bfloat16):
        compiled(*inputs).sum().backward()
    optimizer.step()
    print("step", step)
    if "--end" in sys.argv:
        exec(sys.argv[-1])
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two scripts, and `saved`, their dump."""
    folder = tmp_path_factory.mktemp("a földer")
    (folder / "model.py").write_text(MODEL)
    (folder / "train.py").write_text(TRAIN)
    assert fxcast(folder, "dump", "--steps", 1, "-o", "saved", "train.py").status == 0
    return folder


def test_help_has_examples_and_does_not_import_torch():
    program = """
import sys
from fxcast.cli import app
for command in "dump explain numerics tune lint comms diff report doctor".split():
    app([command, "--help"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.count("Example: ") == printed.count("Exit status: ") == 9


def test_the_program_keeps_its_arguments_input_and_output(home):
    done = fxcast(home, "explain", "--steps", 2, "-m", "train", "--json", "-o", stdin="hello")
    assert done.stdout.startswith("argv ['--json', '-o'] stdin hello\nstep 0\nCompiled: 100%")
    assert "\x1b" not in done.stdout + done.stderr
    assert "compiling graph 0" in done.stderr
    island = (
        f"{line_of(home / 'model.py', '# island')} .* off +folded region: off wins over cpu bf16"
    )
    assert re.search(island, done.stdout)
    first = line_of(home / "model.py", "# first")
    assert re.search(f"{first} +first +linear +cpu bf16 +bf16 +bf16", done.stdout)
    assert re.search(r"last +linear +off +fp32 +fp32", done.stdout)
    assert re.search(
        f"{first} +first +fp32 -> bf16 .* linear under cpu bf16 +fused: into", done.stdout
    )


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(7)", 7),
        ("1 / 0", 1),
        ("raise KeyboardInterrupt", 130),
        ("__import__('signal').raise_signal(15)", 143),
    ],
)
@pytest.mark.quick(status=[1, 143])
def test_what_was_gathered_outlives_the_program(home, tmp_path, ending, status):
    done = fxcast(home, "explain", "--json", "-o", tmp_path, "train.py", "--end", ending)
    assert (done.status, json.loads(done.stdout)["graphs"]) == (status, 1)
    assert "step 0" in done.stderr
    assert ("ZeroDivisionError" in done.stderr) == (status == 1)
    # The cache is warm by now, and the dump is the same.
    assert fxcast(home, "diff", "saved", tmp_path).status == 0
    assert (
        read_dump(tmp_path)["graphs"][0]["code"] == read_dump(home / "saved")["graphs"][0]["code"]
    )


def test_a_dump_has_every_phase_and_the_generated_code(home):
    (graph,) = read_dump(home / "saved")["graphs"]
    assert {stage["phase"] for stage in graph["stages"]} == {
        "dynamo",
        "joint",
        "partition",
        "forward",
        "backward",
    }
    assert {"forward-inductor.py", "backward-inductor.py"} < graph["code"].keys()
    assert any("for_each_vector" in code for code in graph["code"].values())
    done = fxcast(home, "dump", "--stage", "dynamo-fold", "--module", "last", "saved")
    assert_expected_inline(
        done.stdout,
        """\
== graph 0, dynamo, fold
%3: fp32[2, 8] = input
%4: fp32[2] = input
%9: fp32[4, 2] = linear(%8, %3, %4)
""",
    )


def test_a_factory_and_an_exported_program(home):
    torch.export.save(
        torch.export.export(torch.nn.Linear(8, 8), (torch.ones(4, 8),)), home / "m.pt2"
    )
    for target in ("model:make", "m.pt2"):
        data = json.loads(fxcast(home, "explain", "--json", "--autocast", "fp16", target).stdout)
        assert data["ops"][0]["forward"] == "fp16"


def test_a_gpus_casts_and_triton_without_one(home):
    done = fxcast(home, "dump", "--device", "cuda", "--autocast", "bf16", "model:make")
    assert "linear under cuda bf16" in done.stdout, done.stderr
    assert "@triton.jit" in done.stdout
    assert "graph 0, forward, fuse" in done.stdout


def test_a_gpus_preview_follows_the_users_options(tmp_path):
    (tmp_path / "strict.py").write_text(
        "import torch\n"
        "options = {'numerics': 'strict', 'disable': ['simplify']}\n"
        "torch.compile(lambda x: x.half(), backend='fxcast', options=options)(torch.ones(2))"
    )
    done = fxcast(tmp_path, "dump", "--device", "cuda", "--stage", "simplify", "strict.py")
    assert "# skipped: the option 'disable' names it" in done.stdout


def test_the_option_the_variable_and_explain_give_the_same_data(tmp_path, monkeypatch):
    layer, x = torch.nn.Linear(8, 8), torch.ones(4, 8)
    with amp():
        explained = library.explain(layer, x)
        for name, options in (("option", {"dump_dir": tmp_path / "option"}), ("variable", {})):
            monkeypatch.setenv("FXCAST_DUMP_DIR", str(tmp_path / "variable"))
            torch.compiler.reset()
            fxcast_compile(layer, **options)(x)
            dumped = json.loads(fxcast(tmp_path, "explain", "--json", name).stdout)
            # Only a run shows what was left in eager.
            assert dumped == explained.to_dict() | {"coverage": None}
    assert str(explained).startswith("Compiled: 100%")


def test_the_helper_for_goldens():
    with amp():
        golden = testing.dump(lambda x: (x @ x).half(), torch.ones(2, 2))
    assert_expected_inline(
        golden,
        """\
== graph 0, joint, pin
%0: fp32[2, 2] = input
%1: bf16[2, 2] = cast(%0, bf16)
%2: bf16[2, 2] = mm(%1, %1)
%3: fp16[2, 2] = round_to(%2, fp16)
return [%3]
# pinned: the user wrote this rounding""",
    )


def test_a_program_that_compiles_nothing_is_told_what_to_do(home):
    done = fxcast(home, "explain", "model.py")
    assert (done.status, done.stdout[:29]) == (0, "The program compiled nothing.")


def test_diff_ignores_numbers_and_sees_rewiring(tmp_path):
    graph = "%{0}: fp32[2] = input\n%{1}: fp32[2] = input\n%{2}: fp32[2] = sub(%{3}, %{4})\n"
    for name, numbers in {"a": "01201", "renumbered": "75975", "swapped": "01210"}.items():
        (tmp_path / name).write_text(graph.format(*numbers))
    assert fxcast(tmp_path, "diff", "a", "renumbered").status == 0
    done = fxcast(tmp_path, "diff", "a", "swapped", "--json")
    assert done.status == 1
    assert json.loads(done.stdout)["changes"][0]["lines"][1] == "+ %2: fp32[2] = sub(%1, %0)"


def damage(folder, file, change):
    (folder / file).write_text(change((folder / file).read_text()))


@pytest.mark.parametrize(
    ("prepare", "arguments", "message"),
    [
        (None, ["explain", "missing.py"], "there is no file missing.py"),
        (None, ["explain", "-m", "missing"], "there is no module 'missing'"),
        (None, ["explain", "model:missing"], "has no function missing"),
        (None, ["explain", "."], "is not a dump folder"),
        (None, ["numerics", "saved"], "this dump has no numerics"),
        (None, ["dump", "--stage", "x", "saved"], "there is no stage 'x'; choose from"),
        (None, ["dump", "--module", "x", "saved"], "try first, last"),
        (None, ["lint", "--fail-on", "x", "saved"], "choose from FX001"),
        (None, ["dump", "-o", "model.py/x", "train.py"], "cannot write to model.py/x"),
        (None, ["dump", "--stage", "fold", "-o", "saved/", "saved"], "would replace the dump"),
        (None, ["report", "saved", "-o", "model.py"], "model.py is not a report"),
        (("run.json", lambda text: text[:9]), ["comms", "saved"], "is damaged"),
        (("graph0/00-dynamo-input.txt", lambda text: text[:40]), ["dump", "saved"], "cut short"),
        (
            ("graph0/graph.json", lambda text: text.replace('"fate"', '"x"')),
            ["explain", "saved"],
            "damaged",
        ),
        (
            ("manifest.json", lambda text: text.replace('n": 1', 'n": 2')),
            ["report", "saved"],
            "upgrade",
        ),
        (
            ("manifest.json", lambda text: text.replace("run.json", "../model.py")),
            ["dump", "-o", "saved", "train.py"],
            "damaged",
        ),
        (
            ("manifest.json", lambda text: "{}"),
            ["dump", "-o", "saved", "train.py"],
            "is not fxcast's",
        ),
    ],
)
def test_bad_input_gets_one_line_and_harms_no_file(home, tmp_path, prepare, arguments, message):
    folder = shutil.copytree(home, tmp_path / "copy")
    if prepare:
        damage(folder / "saved", *prepare)

    def files():
        return {path: path.read_bytes() for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    before, done = files(), fxcast(folder, *arguments)
    assert (done.status, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert message in done.stderr
    assert files() == before


def test_a_new_dump_replaces_only_the_old_one(home, tmp_path):
    folder = shutil.copytree(home / "saved", tmp_path / "dump")
    (folder / "notes.txt").write_text("mine")
    assert fxcast(home, "dump", "--stage", "fold", "-o", folder, "saved").status == 0
    assert sorted(path.name for path in folder.rglob("*.txt")) == [
        "00-dynamo-fold.txt",
        "notes.txt",
    ]


def test_doctor_says_which_kernels_run_and_why_not(tmp_path):
    data = json.loads(fxcast(tmp_path, "doctor", "--quick", "--json").stdout)
    assert data["kernels"]["cpu"]["path"]
    done = fxcast(tmp_path, "doctor", "--quick", environment={"CXX": "no-such-compiler"})
    assert "Kernels on cpu: none, because there is no C++ compiler" in done.stdout
