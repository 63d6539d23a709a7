"""The backend behaves like the rest of `torch.compile`."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._higher_order_ops import foreach_map
from torch.autograd import forward_ad

import fxcast
from fxcast.passes.pipeline import pass_names
from tests.eager import (
    BF16,
    ONE_BF16_ROUNDING,
    amp,
    assert_matches_eager,
    assert_same,
    fxcast_compile,
    leaves,
)


def mlp():
    return nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 48))


def test_the_backend_needs_no_import_no_triton_and_no_debugger(tmp_path):
    program = """
import sys
sys.modules["triton"] = None
import torch
with torch.autocast("cpu"):
    print(torch.compile(lambda x: x @ x, backend="fxcast")(torch.ones(2, 2)).dtype)
assert not [name for name in sys.modules if name.startswith("fxcast.debug")]
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.strip() == "torch.bfloat16"


def test_weights_are_cast_by_one_launch_of_our_kernel(monkeypatch):
    monkeypatch.setattr("fxcast.passes.context.emulated_dtypes", tuple)
    compiled, x = fxcast_compile(mlp()), torch.randn(32, 48)
    with amp():
        compiled(x)
        with torch.profiler.profile() as profile:
            compiled(x)
    names = [event.name for event in profile.events()]
    assert [name for name in names if name.startswith("fxcast::")] == ["fxcast::run_group"]
    assert "aten::_to_copy" not in names


def test_a_graph_under_forward_mode_keeps_a_later_inputs_tangent():
    compiled, x = fxcast_compile(lambda x: x * 3), torch.ones(4)
    with torch.no_grad(), forward_ad.dual_level(), fxcast.explaining() as report:
        compiled(x)
        assert_same(forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent, x * 3)
    assert "forward-mode tangents" in str(report)


def test_a_proven_kernel_serves_every_size():
    compiled = fxcast_compile(lambda x: x.to(torch.float8_e5m2), fullgraph=True)
    with fxcast.explaining() as report:
        for rows in (3, 5, 1000):
            x = torch.randn(rows, 96)
            torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(compiled(x).float(), x.to(torch.float8_e5m2).float())
    assert len(report.graphs) == 1
    assert "a multiple of 32 elements" in str(report)


def test_dynamic_shapes_compile_once():
    model = mlp()
    compiled = fxcast_compile(model, dynamic=True, fullgraph=True)
    with fxcast.explaining() as report, amp():
        for rows in (5, 2, 70, 3000):
            x = torch.randn(rows, 48)
            assert_same(compiled(x), model(x), ONE_BF16_ROUNDING)
    assert len(report.graphs) == 1


def test_sizes_that_depend_on_data():
    def positive_part(x, w):
        return x[x[:, 0] > 0].half().float() @ w

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        inputs = leaves((40, 48), (48, 48))
        assert_matches_eager(
            positive_part, inputs, region=amp, tolerance=ONE_BF16_ROUNDING, fullgraph=True
        )


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune-no-cudagraphs"])
def test_modes_and_in_place_compile(mode):
    model, x = mlp(), torch.randn(32, 48)
    with amp():
        want = model(x)
        model.compile(backend="fxcast", mode=mode)
        assert_same(model(x), want, ONE_BF16_ROUNDING)


@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
def test_inference_then_training(no_gradients):
    model, x = mlp(), torch.randn(32, 48)
    compiled = fxcast_compile(model)
    with amp():
        want = model(x)
    with amp():
        with no_gradients():
            assert_same(compiled(x), want, ONE_BF16_ROUNDING)
        trained = compiled(x)
    trained.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_channels_last_stays_channels_last():
    net = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    x = torch.randn(2, 4, 9, 9).to(memory_format=torch.channels_last).requires_grad_()
    y, *_ = assert_matches_eager(net, [x], region=amp, tolerance=ONE_BF16_ROUNDING)
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_tied_weights_sum_their_gradients_in_fp32():
    model = nn.Sequential(nn.Embedding(50, 48), nn.Linear(48, 50, bias=False))
    model[1].weight = model[0].weight
    assert_matches_eager(model, [torch.randint(50, (32,))], region=amp, tolerance=1e-3)


def test_inputs_are_mutated_as_in_eager():
    def mutate(x, low, w):
        before = x.to(BF16)
        x.mul_(2)
        low.copy_(x @ w)
        w.add_(1)
        return before, x @ w, x, low, w

    x, w = torch.randint(-9, 9, (2, 8, 8)).float()
    assert_matches_eager(mutate, [x, torch.zeros(8, 8, dtype=BF16), w], region=amp)


def test_a_cast_inside_foreach_map():
    def narrowed(tensors):
        return foreach_map(lambda x: x.to(BF16), tensors)

    tensors = list(torch.randn(2, 1 << 15))
    assert_same(fxcast_compile(narrowed)(tensors), [x.to(BF16) for x in tensors])


def test_caches_hit_and_never_mix(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x = torch.tensor([1e5])

    def outcome(**how):
        torch.compiler.reset()
        counters.clear()
        result = torch.compile(lambda x: x.half().float() * 1.5, **how)(x).item()
        return result, bool(counters["aot_autograd"]["autograd_cache_hit"])

    ours, unpinned = {"backend": "fxcast"}, {"backend": "fxcast", "options": {"disable": ["pin"]}}
    # In 2.13 only the C++ backend skips the round trip, and `compat` keeps it from that.
    unpinned_result = torch.inf if torch.__version__.startswith("2.13.") else 1.5e5
    for is_warm in (False, True):
        assert outcome() == (1.5e5, is_warm)
        assert outcome(**ours) == (torch.inf, is_warm)
        assert outcome(**unpinned) == (unpinned_result, is_warm)


def test_no_global_config_stays_changed():
    def configs():
        return torch._inductor.config.get_config_copy(), torch._functorch.config.get_config_copy()

    before = configs()
    assert_matches_eager(lambda x: x.half(), leaves((3,)), numerics="strict")
    assert configs() == before


def test_inductors_options_and_the_users_own_passes_pass_through():
    seen = []
    options = {"cpp.threads": 1, "post_grad_custom_post_pass": lambda graph: seen.append(graph)}
    assert_matches_eager(lambda x: x.half().float() + 1, [torch.tensor([1e5])], **options)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"numeric": "strict"}}, "did you mean 'numerics'.*numerics, .*disable"),
        ({"options": {"numerics": "exact"}}, "'exact' .* choose from 'default', 'strict'"),
        ({"options": {"disable": ["fusion"]}}, "'fusion' .* choose from .*'fold', .*'fuse'"),
        ({"options": {"disable": "fuse"}}, "takes a list of pass names"),
        ({"options": {"max_autotune": "yes"}}, "max_autotune, got str should be bool"),
        ({"mode": "fastest"}, "fastest.*reduce-overhead"),
    ],
)
def test_bad_options_are_refused_with_the_valid_ones(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="fxcast", **arguments)(torch.ones(1))


# Without `pin`, Inductor drops the rounding to fp16.
@pytest.mark.parametrize("name", [name for name in pass_names() if name != "pin"])
def test_a_disabled_pass_is_reported_and_changes_no_result(name):
    def layer(x, w):
        with amp():
            return x.half().float() @ w

    x, w = torch.randint(-9, 9, (2, 32, 32)).float()
    needs_a_backward = name in ("overwritten", "saved", "unreached")
    w = (w.abs() + 1).requires_grad_(needs_a_backward)
    with fxcast.explaining() as report:
        assert_matches_eager(layer, [x * 1e4, w], disable=[name])
    assert "skipped" in {decision.what for decision in report.decisions()}
