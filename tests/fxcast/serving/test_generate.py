"""`serve`: `generate` gives eager's results from a few graphs, or says why it does not use any."""

import copy
import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

from fxcast.codegen.products.hardware import AVX2_CPU
from fxcast.debug.record.graph_record import GraphRecord
from fxcast.frameworks.transformers import serve
from fxcast.serving import compat, graph
from tests.eager import BF16, amp, assert_same
from tests.fxcast.serving.models import (
    CONFIGS,
    assert_generates_as_in_eager,
    in_eager,
    request,
    tiny,
)
from tests.gpu.fixtures import on_gpus
from tests.tracing import interpreting


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.quick(name=["sliding", "t5"])
def test_fifty_requests_of_random_shapes_take_at_most_four_graphs(graphs, name):
    model, draw = serve(tiny(name), "int8"), random.Random(0)
    reference = in_eager(model)
    for number in range(50):
        arguments = request(
            draw.randint(1, 4), draw.randint(1 + (name == "t5"), 12), draw.randint(1, 3)
        )
        if number % 3 == 0:
            del arguments["attention_mask"]
        assert_generates_as_in_eager(model, arguments, 1e-3, reference)
    assert len(graphs) <= 4


def test_sampling_beams_streaming_and_long_texts_need_no_further_graph(graphs):
    class Streamer(list):
        put, end = list.append, list.reverse

    model = serve(tiny(), None, warm_up=True)
    assert len(graphs) == 2
    assert_generates_as_in_eager(model, request(do_sample=True, num_return_sequences=2))
    assert_generates_as_in_eager(model, request(num_beams=3, new=5))
    assert_generates_as_in_eager(model, request(1, new=140))
    tokens = model.generate(**request(1), streamer=(streamer := Streamer()))
    assert torch.equal(torch.cat([one.flatten() for one in streamer[::-1]]), tokens[0])
    assert len(graphs) == 2


def test_attention_reads_shared_heads_where_they_lie(monkeypatch):
    record = GraphRecord()
    backend = interpreting(record, cpu=AVX2_CPU)
    monkeypatch.setattr(graph, "compile_graph", lambda module, inputs, **_: backend(module, inputs))
    monkeypatch.setattr(compat, "caches_are_on", lambda: False)
    assert_generates_as_in_eager(serve(tiny(), None), request(new=2))
    decisions = [one.what for stage in record.stages for one in stage.decisions]
    assert decisions.count("keys not repeated") == decisions.count("attention in our kernel") == 4


def test_a_returned_cache_goes_on_and_a_draft_model_crops_it(graphs):
    model = serve(tiny(), None)
    got, want = assert_generates_as_in_eager(model, request(1))
    ids = torch.cat([got.sequences, got.sequences[:, :3]], 1)
    whole = in_eager(model).generate(ids, max_new_tokens=4)
    name, _ = next(pair for pair in got.items() if isinstance(pair[1], transformers.Cache))
    for cache in (copy.deepcopy(got[name]), got[name], want[name]):
        assert torch.equal(model.generate(ids, max_new_tokens=4, **{name: cache}), whole)
    assert torch.equal(model.generate(ids, max_new_tokens=4, assistant_model=tiny()), whole)


def test_each_change_of_an_adapter_is_seen(graphs):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = serve(peft.get_peft_model(tiny(), config), "int8")
    arguments = request(new=1)
    first, _ = assert_generates_as_in_eager(model, arguments, 1e-3)
    with model.disable_adapter():
        without, _ = assert_generates_as_in_eager(model, arguments, 1e-3)
    assert not torch.allclose(first.logits[0], without.logits[0], atol=0.1)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data = torch.randn_like(weight)
    assert_generates_as_in_eager(model, arguments, 1e-3)
    assert len(graphs) == 2


def test_a_changed_setting_function_or_autocast_is_seen(graphs, monkeypatch):
    model, arguments = serve(tiny(), None), request(new=1)
    assert_generates_as_in_eager(model, arguments)
    model.model.layers[1].self_attn.scaling = 2.0
    assert_generates_as_in_eager(model, arguments)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: -x)
    assert_generates_as_in_eager(model, arguments)
    with amp():
        assert_generates_as_in_eager(model, arguments, 0.05)
    assert len(graphs) == 4


class Scaling(nn.Module):
    factor = 1.0

    def forward(self, x):
        return self.inner(x) * self.factor


def test_a_changed_numpy_scalar_class_attribute_or_closure_is_seen(graphs, monkeypatch):
    model, arguments = serve(tiny(), None), request(new=1)
    model.model.norm = norm = Scaling()
    for by in 1, 2:
        norm.inner = (lambda factor: lambda x: x * factor)(by)
        assert_generates_as_in_eager(model, arguments)
    monkeypatch.setattr(Scaling, "factor", 3.0)
    assert_generates_as_in_eager(model, arguments)
    for norm.factor in np.linspace(4, 5, 2):
        assert_generates_as_in_eager(model, arguments)
    assert len(graphs) == 5


def test_positions_that_all_sequences_share_get_a_graph_of_their_own(graphs):
    model = serve(tiny(), None)
    for more in {}, {"position_ids": torch.arange(7)[None]}:
        assert_generates_as_in_eager(model, request(new=1, **more))
    assert len(graphs) == 2


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig, None])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.quick(kind=[peft.PromptTuningConfig])
def test_virtual_tokens_and_guidance_are_compiled(graphs, kind):
    config = kind and kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = serve(peft.get_peft_model(tiny(), config) if kind else tiny(), None)
    assert_generates_as_in_eager(model, request(1, guidance_scale=None if kind else 2.0))


def test_threads_share_the_graphs(graphs):
    model, requests = serve(tiny(), None), [request(size, 3 + size) for size in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda one: model.generate(**one), requests))
    for got, one in zip(results, requests, strict=True):
        assert torch.equal(got, in_eager(model).generate(**one))
    assert len(graphs) == 2


def test_a_copy_has_its_own_weights_and_other_calls_stay_in_eager(graphs):
    model = serve(tiny(), "int8")
    torch.save(model, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twin.model.norm.weight.data.neg_()
    ids = request()["input_ids"]
    assert_same(twin(ids).logits, -model(ids).logits, 1e-6)
    assert not graphs
    assert_generates_as_in_eager(twin, request(new=1), 1e-3)
    assert len(graphs) == 1


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("change", "more", "why"),
    [
        (lambda one: one.norm.register_forward_hook(lambda *args: -args[2]), {}, "forward hook"),
        (lambda one: setattr(one.norm, "forward", torch.neg), {}, "`forward` .* was replaced"),
        (lambda one: setattr(one, "norm", Branching()), {}, "cannot be traced"),
        (lambda one: setattr(one, "norm", Counting()), {}, "changes its own attributes"),
        (lambda one: None, {"cache_implementation": "static"}, "StaticCache"),
    ],
    ids=["hook", "replaced", "data-dependent", "stateful", "static cache"],
)
def test_what_no_graph_can_do_runs_in_eager_and_says_why(graphs, change, more, why):
    model = serve(tiny(), None)
    reference = in_eager(model)
    change(model.model), change(reference.model)
    with pytest.warns(UserWarning, match=f"runs in eager.*{why}"):
        assert_generates_as_in_eager(model, request(**more), reference=reference)
    assert not graphs


def test_bad_input_raises_and_is_not_held_against_the_model(graphs):
    model, good = serve(tiny(), "int8"), request(new=1)
    with pytest.raises((RuntimeError, IndexError)):
        model.generate(**good | {"position_ids": torch.zeros(3, 7, dtype=torch.long)})
    for bad in (500, -1):
        with pytest.raises(IndexError, match="outside the model's tables"):
            model.generate(**good | {"input_ids": torch.full((2, 7), bad)})
    assert_generates_as_in_eager(model, good, 1e-3)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (nn.Linear(2, 2), {}, "has no `generate`"),
        (None, {"weights": "int3"}, "int3"),
        (None, {"options": {"wieghts": "int8"}}, "unknown option"),
        (None, {"options": {"weights": "int8"}}, "its argument `weights`"),
        (None, {"weights": None, "calibration": [1]}, "need a lossy format"),
    ],
)
def test_bad_arguments_are_refused_before_any_change(model, arguments, message):
    model = model or tiny()
    with pytest.raises((TypeError, ValueError), match=message):
        serve(model, **arguments)
    assert model.training and all(type(one) is nn.Parameter for one in model.parameters())


@on_gpus("weights, name", [("H100", "int4", "llama"), ("A100", "int8", "t5")], quick=[])
def test_a_model_is_served_on_a_gpu(gpu, weights, name):
    model = serve(tiny(name, BF16).cuda(), weights)
    arguments = {key: one.cuda() if torch.is_tensor(one) else one for key, one in request().items()}
    assert_generates_as_in_eager(model, arguments, 0.03)
