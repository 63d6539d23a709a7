"""Repeated inference reuses the casts of weights, and is never staler than eager."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from fxcast.passes import weight_cache
from tests.eager import FP16, ONE_BF16_ROUNDING, amp, assert_same, fxcast_compile, no_weight_cache


def linear():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)), torch.randn(1, 256)


def convolution():
    layers = [nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()]
    # The activations have the size of a weight, so Inductor would like to recycle its memory.
    return nn.Sequential(*layers), torch.randn(1, 8, 2, 4)


MODELS = pytest.mark.parametrize("build", [linear, convolution])


def kept():
    entries = weight_cache._region.entries.values()
    return [entry.cast for casts in entries for entry in casts.values() if entry.cast is not None]


def assert_fresh(compiled, model, x):
    got = compiled(x)
    with no_weight_cache():
        assert_same(got, model(x), ONE_BF16_ROUNDING)


@MODELS
def test_casts_are_kept_from_the_second_call_to_the_end_of_the_region(build):
    model, x = build()
    compiled = fxcast_compile(model)
    with torch.no_grad(), amp():
        assert_fresh(compiled, model, x)
        assert kept() == []
        assert_fresh(compiled, model, x)
        addresses = [cast.data_ptr() for cast in kept()]
        assert len(addresses) >= 2
        for _ in range(2):
            assert_fresh(compiled, model, x)
        assert [cast.data_ptr() for cast in kept()] == addresses
    assert kept() == []


def step(model):
    model[0].weight.grad = torch.randn_like(model[0].weight)
    torch.optim.SGD(model.parameters(), lr=1).step()


def load(model):
    model.load_state_dict({name: -value for name, value in model.state_dict().items()})


def assign(model):
    model[0].weight.data = -model[0].weight.data


def write_and_clear(model):
    model[0].weight.data.neg_()
    torch.clear_autocast_cache()


@MODELS
@pytest.mark.parametrize("change", [step, load, assign, write_and_clear])
def test_a_change_inside_the_region_is_seen(build, change):
    model, x = build()
    compiled = fxcast_compile(model)
    with torch.no_grad(), amp():
        for _ in range(3):
            compiled(x)
        change(model)
        for _ in range(3):
            assert_fresh(compiled, model, x)


@MODELS
def test_a_write_through_data_is_seen_in_the_next_region(build):
    model, x = build()
    compiled = fxcast_compile(model)
    for _ in range(2):
        with torch.no_grad(), amp():
            for _ in range(3):
                assert_fresh(compiled, model, x)
        model[0].weight.data.neg_()


class Uncached(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", cache_enabled=False):
            return super().forward(x)


@pytest.mark.parametrize(
    ("prepare", "setting", "options"),
    [
        (lambda model: model, torch.inference_mode, {}),
        (lambda model: model, no_weight_cache, {}),
        (lambda model: model.requires_grad_(False), contextlib.nullcontext, {}),
        (lambda model: Uncached(*model), contextlib.nullcontext, {}),
        (lambda model: model, contextlib.nullcontext, {"disable": ["reuse"]}),
    ],
)
def test_nothing_is_kept_where_eager_keeps_nothing_or_when_disabled(prepare, setting, options):
    model, x = linear()
    model = prepare(model)
    compiled = fxcast_compile(model, **options)
    with torch.no_grad(), amp(), setting():
        for _ in range(3):
            assert_fresh(compiled, model, x)
            assert kept() == []
            model[0].weight.data.neg_()


def test_each_dtype_has_its_own_cast():
    model, x = linear()
    compiled = fxcast_compile(model)
    with torch.no_grad(), amp():
        for _ in range(3):
            assert_fresh(compiled, model, x)
            with amp(FP16):
                assert_fresh(compiled, model, x)


def test_a_cast_dies_with_its_weight():
    model, x = linear()
    with torch.no_grad(), amp():
        for _ in range(2):
            fxcast_compile(model)(x)
        assert kept()
        del model
        torch.compiler.reset()
        gc.collect()
        assert kept() == []
