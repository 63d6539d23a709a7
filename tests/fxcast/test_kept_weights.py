"""The life of kept weights: who shares them, when they are made anew, and when they are freed."""

import copy
import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fxcast
from fxcast import compat
from fxcast.observer import Observer
from fxcast.passes.weights.store import STORE
from fxcast.passes.weights.supplier import Request
from tests.eager import BF16, amp, assert_same, fxcast_compile, no_weight_cache, relative_error
from tests.gpu.fixtures import DEVICES, needs_real_gpu
from tests.ranks import run_ranks
from tests.tracing import interpreting

SUMS_IN_ANOTHER_ORDER = 2**-8
ON_THE_HOST = [torch.profiler.ProfilerActivity.CPU]


def copies():
    gc.collect()
    return [tensor for one in STORE._copies.values() for tensor in one.tensors]


@pytest.fixture
def new_copies():
    """Those made since the test began. The list keeps the ids of the others taken."""
    before = copies()
    return lambda: [one for one in copies() if not any(one is old for old in before)]


def quickly_compiled(model, **options):
    counter = CompileCounterWithBackend(interpreting(Observer(), weights="keep", **options))
    return torch.compile(model, backend=counter), counter


def serve(model, x):
    with torch.inference_mode(), amp():
        return model(x)


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))


def test_a_write_that_another_thread_ends_after_a_call_is_seen():
    model, x = nn.Linear(64, 64), torch.ones(1, 64)
    compiled, _ = quickly_compiled(model)
    serve(compiled, x)
    held = [model.weight.data]
    with ThreadPoolExecutor(1) as pool:
        address = pool.submit(lambda: held[0].data_ptr()).result()  # as an op does when it starts
    serve(compiled, x)
    ctypes.memset(address, 0, model.weight.nbytes)
    held.clear()
    assert_same(serve(compiled, x), serve(model, x))


def test_a_graph_that_kept_weights_serves_no_input_with_a_tangent():
    model, (x, slope) = nn.Linear(64, 64).to(BF16), torch.randn(2, 4, 64).to(BF16)
    compiled, _ = quickly_compiled(model)
    with torch.no_grad():
        compiled(x)
        with forward_ad.dual_level():
            got, want = (one(forward_ad.make_dual(x, slope)) for one in (compiled, model))
            assert_same(*(forward_ad.unpack_dual(one).tangent for one in (got, want)))


def step(model, **how):
    for one in model.parameters():
        one.grad = torch.zeros_like(one)
        one.grad[len(one) // 2] = 9
    torch.optim.SGD(model.parameters(), lr=1, **how).step()


def load(model, **how):
    model.load_state_dict(mlp().state_dict(), **how)


def merge(model):
    model[0].weight.data += torch.randn(96, 2) @ torch.randn(2, 64)


def prune(model):
    model[0].weight.data[40:50] = 0


def write_to_a_flat_buffer(model):
    flat = parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(flat, model.parameters())
    flat[500:2000] = 1


CHANGES = {
    "step": step,
    "fused step": lambda model: step(model, fused=True),
    "load": load,
    "assign": lambda model: load(model, assign=True),
    "to": lambda model: model.to(torch.float8_e5m2).float(),
    "merge": merge,
    "in place": torch.no_grad()(lambda model: model[2].bias[30:34].fill_(9)),
    "prune": prune,
    "clip": lambda model: model[2].weight.data.clamp_(max=0.05),
    "foreach": lambda model: torch._foreach_neg_([one.data for one in model.parameters()]),
    "numpy": lambda model: model[0].weight.detach().numpy()[40:50].fill(0),
    "storage": lambda model: model[0].weight.untyped_storage().fill_(0),
    "flat buffer": write_to_a_flat_buffer,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_at_the_next_call_with_no_recompile(name, new_copies):
    model, x = mlp(), torch.randn(3, 64)
    compiled, counter = quickly_compiled(model)
    before = serve(compiled, x)
    CHANGES[name](model)
    after = serve(compiled, x)
    assert relative_error(after, before) > 0.02
    assert_same(after, serve(model, x), SUMS_IN_ANOTHER_ORDER)
    assert (counter.frame_count, len(new_copies())) == (1, 4)


def test_refresh_shows_a_write_from_outside_torch():
    model, x = mlp(), torch.randn(3, 64)
    compiled, outside = quickly_compiled(model)[0], model[0].weight.detach().numpy()
    serve(compiled, x)
    outside[40:50] = 3
    fxcast.refresh(model)
    assert_same(serve(compiled, x), serve(model, x), SUMS_IN_ANOTHER_ORDER)


class Tied(nn.Embedding):
    def forward(self, ids):
        rows = super().forward(ids) * 2
        torch._dynamo.graph_break()
        return nn.functional.linear(rows + self.weight[1], self.weight)


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_reads_a_weight_leaves_its_copy_alone(device, monkeypatch):
    """Nor does a call read anything of a device's memory on the host."""
    model, ids = Tied(50, 64, device=device), torch.arange(5, device=device)
    compiled = fxcast_compile(model, weights="keep")
    with torch.no_grad(), amp(device=device):
        compiled(ids)
        with monkeypatch.context() as patch, torch.profiler.profile(activities=ON_THE_HOST) as run:
            patch.delattr(Request, "make")
            compiled(ids)
        assert {"aten::equal", "aten::item"}.isdisjoint(one.name for one in run.events())
        model.weight.data[20:30] = 0
        assert_same(compiled(ids), model(ids), SUMS_IN_ANOTHER_ORDER)


def test_a_returned_view_of_a_weight_is_one_of_the_weight():
    layer = nn.Linear(64, 64)
    _, row = serve(quickly_compiled(lambda x: (layer(x), layer.weight[3]))[0], torch.randn(3, 64))
    assert row.untyped_storage() is layer.weight.untyped_storage()


def test_a_freed_weight_is_an_error_until_it_is_back():
    model, x = mlp(), torch.randn(3, 64)
    compiled, weight = quickly_compiled(model)[0], model[0].weight
    serve(compiled, x)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="the memory of a weight is not allocated"):
        serve(compiled, x)
    weight.untyped_storage().resize_(weight.nbytes)
    weight.data.normal_()
    assert_same(serve(compiled, x), serve(model, x), SUMS_IN_ANOTHER_ORDER)


def test_replaced_weights_leave_no_key_behind():
    model, x = mlp(), torch.randn(3, 64)
    compiled, counts = quickly_compiled(model)[0], []
    for _ in range(4):
        model[0].weight.data = torch.randn(96, 64)
        serve(compiled, x)
        counts.append(sum(map(len, STORE._keys.values())))
    assert counts[-1] <= counts[0]


def under_fsdp2():
    model, x = Stack(nn.Linear(64, 64, bias=False)), torch.randn(4, 64)
    model.compile(backend="fxcast", options={"weights": "keep"})
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    # As on a GPU, whose allocator hands out the same address again.
    torch.distributed.fsdp._fully_shard._fsdp_param.free_storage = lambda _: None
    for _ in range(2):
        with torch.no_grad(), amp():
            assert_same(model(x), x @ model[0].weight.full_tensor().T, SUMS_IN_ANOTHER_ORDER)
            model[0].weight.to_local()[10:20] += 1
    fxcast.refresh(model)
    return [one.stamp for one in STORE._copies.values()]


def test_fsdp2s_shards_are_seen_and_refreshed():
    assert run_ranks(2, under_fsdp2) == [[None], [None]]


def test_graphs_and_threads_share_one_copy_that_is_updated_in_place(new_copies, monkeypatch):
    model = mlp().requires_grad_(False)
    compiled, counter = quickly_compiled(model)
    inputs = [torch.randn(1, 64), torch.randn(2, 7, 64)]
    original = copy.deepcopy(model.state_dict())
    for x in inputs:
        serve(compiled, x)
    addresses = [one.data_ptr() for one in new_copies()]
    # The second graph sees the same weights as before, though the copy has changed meanwhile.
    merge(model)
    serve(compiled, inputs[0])
    model[0].weight.data.copy_(original["0.weight"])
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: serve(compiled, x), inputs[1:] * 8))
    assert_same(got, [serve(model, inputs[1])] * 8, SUMS_IN_ANOTHER_ORDER)
    assert (counter.frame_count, len(addresses)) == (2, 4)
    assert [one.data_ptr() for one in new_copies()] == addresses

    serve(compiled, inputs[0])
    monkeypatch.delattr(Request, "make")
    step(mlp(), fused=True)
    for x in inputs:
        serve(compiled, x)


def test_blocks_that_share_a_graph_have_their_own_copies(new_copies):
    class Block(nn.Linear):
        def forward(self, x):
            return x + super().forward(x)

    model = nn.Sequential(*(Block(64, 64, bias=False) for _ in range(3)))
    x = serve(torch.randn, (3, 64))
    want = serve(model, x)
    counter = CompileCounterWithBackend(interpreting(Observer(), weights="keep"))
    for block in model:
        block.compile(backend=counter)
    assert_same([serve(model, x), serve(model, x)], [want] * 2, SUMS_IN_ANOTHER_ORDER)
    assert (counter.frame_count, len(new_copies())) == (1, 3)


def test_copies_are_freed_with_their_model(new_copies):
    model = mlp()
    compiled = fxcast_compile(model, weights="int8")
    serve(compiled, torch.randn(3, 64))
    kept = list(map(weakref.ref, new_copies()))
    del model, compiled
    gc.collect()
    assert len(kept) == 2 * 4  # codes, scales, factors and a bias
    assert not any(one() is not None for one in kept)


def test_calls_leave_no_tensor_behind():
    compiled, x = fxcast_compile(mlp(), weights="int8"), torch.randn(3, 64)

    def tensors_after(calls):
        for _ in range(calls):
            serve(compiled, x)
        gc.collect()
        return sum(type(one) is torch.Tensor for one in gc.get_objects())

    warm = tensors_after(2)
    assert tensors_after(500) <= warm


def test_a_model_made_under_inference_mode_is_kept_too():
    with torch.inference_mode():
        model, x = mlp(), torch.randn(3, 64)
        compiled, _ = quickly_compiled(model)
        serve(compiled, x)
        load(model)
    assert_same(serve(compiled, x), serve(model, x), SUMS_IN_ANOTHER_ORDER)


def test_one_compiled_model_trains_and_evaluates_in_turn():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
    )
    compiled, x = fxcast_compile(model, weights="keep"), torch.randn(4, 3, 8, 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(3):
        with amp():
            loss = compiled.train()(x).square().sum()
        loss.backward()
        optimizer.step()
        assert_same(serve(compiled.eval(), x), serve(model, x), 0.02)
    with torch.no_grad():  # only the statistics change, with no trace on their version counters
        model.train()(3 * x + 1)
    assert_same(serve(compiled.eval(), x), serve(model, x), 0.02)
    assert serve(compiled, x * torch.nan).isnan().all()


def test_copies_are_static_inputs(monkeypatch):
    """Or CUDA graphs would copy them in each call."""
    static, compile_half = [], compat.compile_half

    def spy(half, inputs, **how):
        static.extend(inputs[at].dtype for at in how["static_input_idxs"])
        return compile_half(half, inputs, **how)

    monkeypatch.setattr(compat, "compile_half", spy)
    with compat.running_every_pass():
        serve(fxcast_compile(mlp(), weights="int8"), torch.randn(3, 64))
    assert static.count(torch.int8) == 2


@needs_real_gpu
@pytest.mark.parametrize("weights", ["keep", "int8", "e4m3"])
@pytest.mark.parametrize("rows", [1, 300])
def test_cuda_graphs_see_a_merge(weights, rows):
    model, x = mlp().cuda(), torch.randn(rows, 64, device="cuda")
    options = {"weights": weights, "matmul": None if weights == "keep" else weights}
    compiled = fxcast_compile(model, **options, **{"triton.cudagraphs": True})
    for _ in range(5):
        model[0].weight.data += torch.randn_like(model[0].weight) / 8
        with torch.inference_mode(), amp(device="cuda"):
            assert_same(compiled(x), model(x), SUMS_IN_ANOTHER_ORDER if weights == "keep" else 0.08)


def test_refresh_wants_a_module():
    with pytest.raises(TypeError, match="takes the module that holds the weights, not a dict"):
        fxcast.refresh({})


def test_the_option_is_read_however_it_is_spelled():
    x = torch.randn(3, 64)
    with pytest.raises(Exception, match=r"'int3' is not a valid format for 'weights'.*'keep'"):
        serve(fxcast_compile(mlp(), weights="int3"), x)
    with torch.inference_mode(), amp():
        report = fxcast.explain(fxcast_compile(mlp(), weights=" INT8"), x)
    assert report.to_dict()["kept_bytes"] == 96 * 64 + 64 * 128 + 3 * 4 * (96 + 64)
    assert "Kept: 15.88 KiB, 2 weight kept in int8" in str(report)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.quick(cache=["dynamic"])
def test_generate_gives_eagers_logits_from_one_copy(cache, new_copies):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=99, num_hidden_layers=1)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 99, (2, 5))
    # Forced tokens, or a tie between two of them would send the runs different ways.
    how = {"cache_implementation": cache, "prefix_allowed_tokens_fn": lambda _, seen: [len(seen)]}
    how |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with no_weight_cache():
        want = serve(lambda ids: model.generate(ids, **how).logits, ids)
    model.forward, _ = quickly_compiled(model.forward)
    got = serve(lambda ids: model.generate(ids, **how).logits, ids)
    assert_same(got, want, 0.02)
    assert len(new_copies()) == 5


class Stack(nn.Sequential):
    def forward(self, x):  # Dynamo starts no graph in torch's own code
        return super().forward(x)


def under_ddp():
    model = Stack(*(nn.Linear(640, 640, bias=False) for _ in range(3)))
    wrapped, x = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), torch.randn(3, 640)
    with fxcast.explaining() as report, torch.no_grad(), amp():
        got, want = fxcast_compile(wrapped, weights="keep")(x), model(x)
    assert_same(got, want, SUMS_IN_ANOTHER_ORDER)
    return len(report.graphs), report.to_dict()["kept_bytes"]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="no weight is kept")
def test_ddps_parts_of_a_graph_keep_their_weights():
    ((graphs, kept_bytes),) = run_ranks(1, under_ddp)
    assert graphs > 1
    assert kept_bytes == 3 * 640 * 640 * BF16.itemsize
