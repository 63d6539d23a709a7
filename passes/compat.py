"""The private torch APIs that the passes use, and nothing else."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._functorch import config as aot_config
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import lowering, pattern_matcher
from torch._inductor.virtualized import V, ops
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)

__all__ = ["OpOverload"]

aten = torch.ops.aten

CONVERT = torch.ops.prims.convert_element_type.default
UNSAFE_VIEW = aten._unsafe_view.default
CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default

enter_region = torch.amp.autocast_mode._enter_autocast
exit_region = torch.amp.autocast_mode._exit_autocast
without_autocast = torch._C._DisableAutocast
sort_topologically = pattern_matcher.stable_topological_sort


def autocast_devices() -> list[str]:
    """The device types that have autocast rules."""
    return list(torch._C._autocast_supported_devices())


@contextlib.contextmanager
def tracing_like_eager() -> Iterator[None]:
    """Have AOTAutograd's trace meet the autocast rules that eager meets.

    Backward is traced as eager runs it, outside the forward's autocast. And `interpolate` is traced
    through Python twins of its ops, which never call the overloads that have the rules.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(aot_config.patch(backward_pass_autocast="off"))
        for op in _resizing_ops():
            twins = {key: _casting_first(op, twin) for key, twin in op.py_kernels.items()}
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, twins))
            op._dispatch_cache.clear()
        yield


@functools.cache
def _resizing_ops() -> list[OpOverload]:
    names = " ".join(torch._C._dispatch_get_all_op_names())
    return [getattr(aten, name).vec for name in re.findall(r"aten::(_?upsample_\w+)\.vec", names)]


def _casting_first(op: OpOverload, twin: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: torch.Tensor, *sizes: Any) -> Any:
        if torch.is_autocast_enabled(x.device.type):
            # What the dispatcher does with a small tensor of this kind.
            shape, dtype, device = [2] * x.dim(), x.dtype, x.device
            with _disable_current_modes(), no_python_dispatcher(), FakeTensorMode():
                probe = torch.empty(shape, dtype=dtype, device=device)
                dtype = op(probe, shape[2:], *sizes[1:-1], None).dtype
            x = x.to(dtype)
        return twin(x, *sizes)

    return call


def only_runs_subgraphs(node: fx.Node) -> bool:
    """Whether `node` is control flow, such as `cond`: autocast acts only on the ops inside."""
    op = node.target
    return isinstance(op, HigherOrderOperator) and not any(
        key.name.startswith("Autocast") for key in op.py_kernels
    )


def backward_subgraph(node: fx.Node) -> object:
    """The argument of `node` that holds an `autograd.Function`'s backward, if there is one."""
    name = node.target.name() if isinstance(node.target, HigherOrderOperator) else None
    return node.args[1] if name == "autograd_function_apply" else None


def is_a_whole_eager_op(cast: fx.Node) -> bool:
    """Whether eager runs `cast` as an op of its own, and not as a step of another."""
    # The tracer stores a copy of the op, which equals no other.
    return str(cast.meta.get("original_aten")) in (str(aten._to_copy.default), str(CONVERT))


def eager_op_name(node: fx.Node) -> str:
    """The ATen op, such as "add", that eager runs where the graph has `node`."""
    return str(node.meta.get("original_aten")).removeprefix("aten.").partition(".")[0]


def functional_collective(op: object) -> str:
    """The name of `op` if it is a functional collective or a wait, and else nothing."""
    qualified = getattr(op, "_qualified_op_name", None) or getattr(op, "_name", "")
    namespace, _, name = str(qualified).partition("::")
    if namespace not in ("_c10d_functional", "_c10d_functional_autograd", "_dtensor"):
        return ""
    return "" if name.startswith(("_", "mesh_")) else name


def collective_op(name: str) -> OpOverload:
    op: OpOverload = getattr(torch.ops._c10d_functional, name).default
    return op


def process_group(argument: Any) -> "torch.distributed.ProcessGroup":
    """The group that a functional collective's last argument stands for."""
    if isinstance(argument, fx.Node):
        argument = argument.meta.get("val", argument.meta.get("example_value"))
    if isinstance(argument, str):
        return torch.distributed.distributed_c10d._resolve_process_group(argument)  # type: ignore[attr-defined, arg-type]
    return real_object(argument)  # type: ignore[no-any-return]


def real_object(traced: object) -> Any:
    """A group or a mesh, which Dynamo may have wrapped."""
    return traced.real_obj if isinstance(traced, FakeScriptObject) else traced


def is_library_call(op: object) -> bool:
    """Whether Inductor calls `op` as it is, having no lowering that it could fuse."""
    if isinstance(op, HigherOrderOperator):
        return True
    return isinstance(op, OpOverload) and (op not in lowering.lowerings or op in lowering.fallbacks)


def example_size(size: int | torch.SymInt) -> int:
    """The value of `size` in the call being compiled, or 0 if it depends on data. Adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def upper_bounds(size: torch.SymInt) -> Callable[[sympy.Expr], sympy.Expr]:
    """Bounds an expression by the ranges that the guards allow to the symbols of `size`'s graph."""
    guards = size.node.shape_env
    assert guards is not None
    return lambda bounded: guards.bound_sympy(bounded).upper


@contextlib.contextmanager
def faking(values: object) -> Iterator[None]:
    """Run ops on the fake tensors in `values`, for their shapes, strides and dtypes."""
    mode = detect_fake_mode(values) or contextlib.nullcontext()
    with mode, enable_python_dispatcher(), without_autocast(), torch.no_grad():
        yield


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Run eager's own kernels on real tensors, while a graph is being compiled."""
    with _disable_current_modes(), no_python_dispatcher(), without_autocast():
        yield


def lower_as_rounding(op: OpOverload) -> None:
    """Have Inductor fuse `op(x, dtype)` like any cast, but never skip its rounding."""

    def lower(source: Any, dtype: torch.dtype) -> Any:
        # Inductor holds 16-bit values in fp32 variables, and its plain cast only relabels them.
        def round_value(value: Any) -> Any:
            stored = ops.to_dtype(value, dtype, use_compute_types=False)
            return ops.to_dtype(stored, torch.float32, src_dtype=dtype)

        pointwise: Callable[[Any], Any] = lowering.make_pointwise(
            round_value, override_return_dtype=dtype
        )
        return pointwise(source)

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def lower_as_read_only(op: OpOverload) -> None:
    """Keep Inductor from recycling the memory of the tensors that `op` returns.

    They pass for views of its inputs, which it frees after their last use. It would hold anything
    in its `never_reuse_buffers` until the graph ends.
    """
    call = lowering.fallback_handler(op)

    def lower(*args: Any, **kwargs: Any) -> Any:
        results = call(*args, **kwargs)
        first: Any = V.graph.get_buffer(results[0].get_name())
        (kernel,) = first.inputs
        kernel.alias_names += [one.get_name() for one in kernel.inputs]
        return results

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def is_parameter(node: fx.Node) -> bool:
    """Whether `node` is a graph input that Dynamo knows to be a module's parameter or buffer."""
    context = TracingContext.try_get()
    if node.op != "placeholder" or context is None or context.fw_metadata is None:
        return False
    return getattr(node.meta.get("desc"), "idx", None) in context.fw_metadata.static_input_indices


def version(tensor: torch.Tensor) -> int:
    return tensor._version


class _FirstOperand(TorchDispatchMode):
    """Sees the operand of the last op, after autocast has cast it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operand: torch.Tensor = args[0]
        return op(*args, **(kwargs or {}))


def plant_cached_cast() -> torch.Tensor:
    """A new tensor that only eager autocast's weight cache holds on to."""
    weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    seen = _FirstOperand()  # type: ignore[no-untyped-call]
    # `with seen` would save and restore process-wide flags, which racing threads leave set.
    _push_mode(seen)
    try:
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
            torch.mm(weight, weight)
    finally:
        _pop_mode()
    return seen.operand


def has_matrix_instructions(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of a 16-bit `dtype` in hardware, and torch uses it."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not _emulates_bf16()


def _emulates_bf16() -> bool:
    """oneDNN claims bf16 on every AVX-512 CPU, also on those where it only emulates it."""
    features = torch.cpu.get_capabilities()
    return features["architecture"] == "x86_64" and not features["avx512_bf16"]
