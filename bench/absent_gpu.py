"""Inductor's code for an H100, generated on a machine that has none.

Autograd refuses fake CUDA tensors, but Inductor's code generator does not. So a step is traced and
split on the CPU, with the choices of an H100, and each half is then lowered for fake CUDA inputs.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._pytree import tree_leaves

from fxcast import compat
from fxcast.driver import Compilation
from fxcast.passes import pipeline
from fxcast.passes.context import Context, Machine, Options
from fxcast.passes.graph.origin import call_name
from fxcast.passes.matmul.hardware import H100

_CUDA = torch.device("cuda", 0)
_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)'''", re.S)
_MACHINE = replace(Machine((), "avx512"), has_device=False, cpu=H100)
_PROPERTIES = SimpleNamespace(
    name="H100",
    gcnArchName="",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block_optin=227 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


@dataclass(frozen=True)
class Generated:
    """The forward or the backward."""

    graph: fx.Graph
    source: str
    kernels: list[Any]
    """Inductor's Triton kernels, which are not compiled yet."""
    launches: int
    bytes: int
    """Read and written by those launches, which leave out products and attention."""
    all_bytes: int
    """With each operand and result of those too."""


class _Split(BaseException):
    """Ends a compilation once its halves are known."""


def halves(step: Callable[[], object]) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward of the first graph that `step` compiles. Nothing runs."""

    def stopping(partition: Callable[..., Any]) -> Callable[..., None]:
        def split(*args: Any, **kwargs: Any) -> None:
            raise _Split(*partition(*args, **kwargs))

        return split

    stocks = stopping(compat.min_cut_partition)
    patches = (
        mock.patch.object(compile_fx, "min_cut_rematerialization_partition", stocks),
        mock.patch.object(Compilation, "run_partition", stopping(Compilation.run_partition)),
    )
    return _until_split(step, *patches)


def whole(step: Callable[[], object]) -> fx.GraphModule:
    """The same for a step that does not train."""

    def stop(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        raise _Split(graph)

    return _until_split(step, mock.patch.object(compat, "compile_half", stop))[0]


def _until_split(step: Callable[[], object], *patches: Any) -> Any:
    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        for patch in (*patches, mock.patch.object(Machine, "here", lambda: _MACHINE)):
            stack.enter_context(patch)
        stack.enter_context(compat.running_every_pass())
        try:
            step()
        except _Split as found:
            return found.args
    raise RuntimeError("the step compiles no graph of that kind")


def saved_bytes(backward: fx.GraphModule) -> int:
    saved = backward.graph.find_nodes(op="placeholder")
    return sum(_bytes(one) for one in saved if not one.name.startswith(("primals", "tangents")))


def generate(half: fx.GraphModule, is_ours: bool) -> Generated:
    """With `is_ours`, fxcast's passes for a split graph run first."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    examples = [node.meta["val"] for node in half.graph.find_nodes(op="placeholder")]
    with mode:
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_CUDA) for x in examples
        ]
    for node in half.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", _CUDA)
    view_to_reshape(half)
    half.recompile()
    with as_on_an_h100(), V.set_fake_mode(mode), torch.no_grad():
        FakeTensorProp(half, mode=mode).propagate_dont_convert_inputs(*inputs)
        if is_ours:
            list(pipeline.run(half.graph, pipeline.Level.SPLIT, Context(Options(), _MACHINE)))
            half.recompile()
        lowering = GraphLowering(half, example_inputs=inputs, shape_env=mode.shape_env, graph_id=0)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]), DebugContext():
            lowering.run(*inputs)
            source = lowering.codegen()[0].value
            kernels = [_defined(one) for one in re.findall(_KERNEL, source)]
            fused = [one for one in lowering.scheduler.nodes if not one.is_extern()]
            moved = sum(one.get_read_write_buffers_sizes() for one in fused)
    calls = [node for node in half.graph.nodes if str(node.target).startswith("fxcast.run")]
    moved += sum(_bytes(one) for call in calls for one in (call, *call.all_input_nodes))
    operands = (
        one
        for call in half.graph.nodes
        if _is_a_product(call)
        for one in (call, *call.all_input_nodes)
    )
    everything = moved + sum(map(_bytes, operands))
    launches = len(re.findall(r"\.run\(", source)) + len(calls)
    return Generated(half.graph, source, kernels, launches, moved, everything)


def _is_a_product(node: fx.Node) -> bool:
    name = call_name(node)
    return name.endswith("mm") or "convolution" in name or "attention" in name


def _defined(name_and_source: tuple[str, str]) -> Any:
    name, source = name_and_source
    return getattr(PyCodeCache.load(source), name)


def _bytes(node: fx.Node) -> int:
    tensors = [one for one in tree_leaves(node.meta.get("val")) if isinstance(one, Tensor)]
    return sum(one.numel() * one.itemsize for one in tensors)


@contextlib.contextmanager
def as_on_an_h100() -> Iterator[None]:
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import make_backend

    interface = "torch._dynamo.device_interface.CudaInterface"
    answers = {
        "torch.cuda.current_device": 0,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.get_device_properties": _PROPERTIES,
        f"{interface}.get_compute_capability": 90,
        f"{interface}.get_device_properties": _PROPERTIES,
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
        "torch.utils._triton.has_triton": True,
        "torch.utils._triton.triton_backend": make_backend(GPUTarget("cuda", 90, 32)),
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        stack.enter_context(config.patch(compile_threads=1))
        yield
