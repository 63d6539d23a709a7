import pickle

import pytest
import safetensors.torch
import torch

from fxcast.codegen.policy import Policy
from fxcast.distributed.handle import Handle
from fxcast.frameworks import state_file

NAME = "fxcast-rank1-of-2.safetensors"


def handle_with(residual):
    handle = Handle(Policy("e4m3"), error_feedback=True, rank=1, world_size=2)
    handle.residuals["weight/sent"] = residual
    return handle


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_state_comes_back_from_a_path_with_spaces_and_accents(tmp_path):
    saved, loaded = handle_with(torch.randn(9)), handle_with(torch.zeros(9))
    state_file.save(saved, tmp_path / "mes données")
    state_file.load(loaded, tmp_path / "mes données")
    assert torch.equal(loaded.residuals["weight/sent"], saved.residuals["weight/sent"])


def test_a_rank_still_saves_its_own_state_once_the_process_group_is_gone():
    saved, loaded = handle_with(torch.randn(9)), handle_with(torch.zeros(9))
    loaded.load_state_dict(saved.gather_state_dict())
    assert torch.equal(loaded.residuals["weight/sent"], saved.residuals["weight/sent"])


def versioned(residual, version):
    return safetensors.torch.save({"weight/sent": residual}, {"fxcast version": version})


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (lambda _: versioned(torch.ones(9), "1")[:-5], "header|covered"),
        (lambda folder: pickle.dumps(Trap(folder / "sprung")), "header"),
        (lambda _: safetensors.torch.save({"weight": torch.ones(9)}), "not a compression state"),
        (lambda _: versioned(torch.ones(9), "2"), "upgrade fxcast"),
        (lambda _: versioned(torch.ones(8), "1"), "another model"),
        (lambda _: versioned(torch.full([9], torch.nan), "1"), "damaged"),
    ],
    ids=["cut short", "a pickle", "weights", "newer", "another model", "not finite"],
)
def test_a_bad_file_is_refused_and_changes_nothing(contents, cause, tmp_path):
    (tmp_path / NAME).write_bytes(contents(tmp_path))
    handle = handle_with(torch.zeros(9))
    with pytest.raises(ValueError, match=f"{NAME}; move it away.*({cause})"):
        state_file.load(handle, tmp_path)
    assert not handle.residuals["weight/sent"].any()
    assert [path.name for path in tmp_path.iterdir()] == [NAME]
