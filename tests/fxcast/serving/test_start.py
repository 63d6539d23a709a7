"""`serve` from a folder, with the generated C++, and in a second process."""

import subprocess
import sys

import peft
import pytest
import torch

import fxcast
from fxcast.codegen.cpu.toolchain import cache_directory
from fxcast.frameworks.transformers import serve
from fxcast.passes.weights.shrunk import ShrunkWeight
from fxcast.serving import generation
from tests.eager import BF16, assert_same
from tests.fxcast.serving.models import assert_generates_as_in_eager, in_eager, request, tiny

SECOND_PROCESS = """
import sys, torch
from torch._inductor import cpp_builder
from fxcast.frameworks.transformers import serve
from fxcast.serving import generation

def only_preprocess(self, build=cpp_builder.CppBuilder.build):
    assert not self.get_target_file_path().endswith((".so", ".o"))
    build(self)

generation.compile_step, cpp_builder.CppBuilder.build = None, only_preprocess
print(serve(sys.argv[1]).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4).tolist())
"""


def saved(folder, name="llama"):
    model = tiny(name, BF16).eval()
    fxcast.shrink(model, "int4")
    fxcast.save(model, folder)
    return model


@pytest.mark.filterwarnings("ignore:fxcast. only fxcast.load will open")
@pytest.mark.parametrize("name", ["llama", "experts"])
@pytest.mark.quick(name=["experts"])
def test_steps_run_no_python_op_and_a_second_process_compiles_nothing(tmp_path, name):
    reference, model = saved(tmp_path, name), serve(tmp_path)
    for batch, length in ((1, 9), (3, 70)):
        assert_generates_as_in_eager(model, request(batch, length, 2), 0.1, reference)
    with torch.profiler.profile() as profile:
        want = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)
    assert not [one.name for one in profile.events() if one.name.startswith("fxcast::")]
    command = [sys.executable, "-c", SECOND_PROCESS, tmp_path]
    assert subprocess.check_output(command, text=True).strip() == str(want.tolist())


@pytest.mark.long
def test_a_damaged_graph_on_disk_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FXCAST_CACHE_DIR", str(tmp_path))
    model, compiled = tiny(), []
    step = generation.compile_step
    monkeypatch.setattr(generation, "compile_step", lambda *args: compiled.append(1) or step(*args))

    def compilations():
        assert_generates_as_in_eager(serve(in_eager(model), None), request(new=1))
        return len(compiled)

    assert (compilations(), compilations()) == (1, 1)
    (path,) = cache_directory().glob("*.graph")
    path.write_bytes(path.read_bytes()[:-9])
    assert (compilations(), compilations()) == (2, 2)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_folder_opens_as_it_was_saved(tmp_path, name):
    want, got = saved(tmp_path, name).state_dict(), serve(str(tmp_path)).state_dict()
    assert want.keys() == got.keys()
    for key, one in want.items():
        assert isinstance(got[key], ShrunkWeight) == isinstance(one, ShrunkWeight)
        assert_same(got[key] + 0, one + 0)


def test_an_adapters_folder_brings_its_base(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    base = serve(tmp_path / "base", None)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    (tuned := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "adapter")
    ids = request()["input_ids"]
    assert_same(serve(tmp_path / "adapter", "int8")(ids).logits, tuned(ids).logits, 0.05)


def test_a_head_that_was_saved_apart_from_its_table_is_not_tied_to_it(tmp_path):
    model = tiny("t5").eval()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    fxcast.shrink(model, "int8")
    fxcast.save(model, tmp_path)
    ids = request()["input_ids"]
    assert_same(*(one(ids, decoder_input_ids=ids).logits for one in (serve(tmp_path), model)))
    with pytest.raises(FileNotFoundError, match="is no folder"):
        serve("./nothing")
