"""What release 0.1.0 offered still works, and what it stored still opens.

api.json lists what its manual shows. It wrote state-v1/ and dump-v1.zip itself, and
those may never change. The archive holds a script, its dump, and what each command printed for it.
model-v1/ is the first format of `fxcast.save`, and may never change either.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from fxcast import load as load_model
from fxcast.frameworks import state_file
from tests.fxcast.debug.command import fxcast
from tests.ranks import run_ranks
from tests.released import resuming, saved_model, surface

HERE = Path(__file__).parent
API = json.loads((HERE / "api.json").read_text())


def test_every_name_takes_the_arguments_that_it_took():
    for name, released in API["names"].items():
        now = surface.parameters(surface.look_up(name))
        assert now[: len(released)] == released, name
        assert all(default is not None for _, _, default in now[len(released) :]), name


def test_every_command_has_its_flags():
    for command, flags in API["flags"].items():
        assert set(flags) <= set(surface.flags()[command])


def test_every_option_and_pass_name_is_taken(tmp_path):
    options = {"numerics": "strict", "wire": "e5m2", "wire_min_bytes": 1, "dump_dir": tmp_path}
    options["disable"] = API["passes"]
    compiled = torch.compile(lambda x: x @ x, backend="fxcast", options=options)
    assert compiled(torch.ones(1, 1)).item() == 1
    assert (tmp_path / "manifest.json").exists()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(HERE / "dump-v1.zip", folder)
    return folder


def assert_holds(now, released):
    """Keys may be added, and nothing else may change."""
    if isinstance(released, dict):
        for key, entry in released.items():
            assert_holds(now[key], entry)
    elif isinstance(released, list):
        for pair in zip(now, released, strict=True):
            assert_holds(*pair)
    else:
        assert now == released


@pytest.mark.parametrize("command", ["explain", "lint", "comms", "numerics"])
def test_a_dump_of_version_1_gives_the_same_reports(stored, command):
    printed = stored / "printed" / command
    assert fxcast(stored, command, "dump").stdout == printed.with_suffix(".txt").read_text()
    now = json.loads(fxcast(stored, command, "--json", "dump").stdout)
    assert_holds(now, json.loads(printed.with_suffix(".json").read_text()))


def test_a_dump_of_version_1_opens_whole(stored):
    shown = fxcast(stored, "dump", "dump").stdout
    files = [*(stored / "dump/graph0").glob("*.txt"), *(stored / "dump/graph0/code").iterdir()]
    assert len(files) > 20
    assert all(path.read_text().rstrip() in shown for path in files)
    assert fxcast(stored, "report", "dump").status == 0
    codes = ",".join(API["lint codes"])
    assert fxcast(stored, "lint", "--fail-on", codes, "dump").status == 1


def _resume():
    folder, found = HERE / "state-v1", []
    for load in (
        lambda handle: handle.load_state_dict(torch.load(folder / "gathered.pt")),
        lambda handle: state_file.load(handle, folder),
        lambda handle: None,
    ):
        model, handle = resuming.compressed()
        load(handle)
        found.append(resuming.reduced_gradients(model, 1))
    return [torch.equal(one, torch.load(folder / "next-gradients.pt")) for one in found]


def test_a_compression_state_of_version_1_resumes_bit_for_bit():
    assert run_ranks(2, _resume) == [[True, True, False]] * 2


def test_a_saved_model_of_version_1_has_its_values():
    with torch.device("meta"):
        model = saved_model.network()
    load_model(model, HERE / "model-v1")
    values = {name: one + 0 for name, one in saved_model.tensors(model).items()}
    torch.testing.assert_close(values, torch.load(HERE / "model-v1/values.pt"), rtol=0, atol=0)
