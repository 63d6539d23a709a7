"""The private torch APIs that serving uses, and nothing else."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Bundle
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._functorch import config as aot_config
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx

__all__ = ["compile_lock"]

MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
"""torch's own bookkeeping in each module, which no forward pass computes with."""


def hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_hooks() -> bool:
    home = nn.modules.module
    return bool(home._global_forward_pre_hooks or home._global_forward_hooks)


class Tracer:
    """Traces with sizes that may be anything from 1 on. Dynamo would compile anew for a 1."""

    def __init__(self) -> None:
        self._shapes = symbolic_shapes.ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._shapes)
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with (
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            aot_config.patch(bundled_autograd_cache=True),
            tracing(TracingContext(self._mode)),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield

    def size(self, example: int) -> Any:
        source = LocalSource(f"size{next(self._numbers)}")
        symbol = self._shapes.create_symbol(example, source, symbolic_shapes.DimDynamic.DYNAMIC)
        size = self._shapes.create_symintnode(symbol, hint=example, source=source)
        torch._check(size >= 1)
        return size

    def tensor(self, like: Tensor, shape: Sequence[Any] | None = None) -> Tensor:
        """With a `shape` of its own it is contiguous."""
        with self._mode:
            if shape is not None:
                return torch.empty(shape, dtype=like.dtype, device=like.device)
            layout = like.shape, like.stride()
            return torch.empty_strided(*layout, dtype=like.dtype, device=like.device)

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Any], inlined: Mapping[Any, Any]
    ) -> fx.GraphModule:
        """Gives a graph of ATen ops that the backend takes for one of Dynamo's."""
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
            module = make_fx(function, inlined, tracing_mode="symbolic")(*inputs)
        module.graph.eliminate_dead_code()
        module.graph.set_codegen(fx.graph.CodeGen())
        for node in module.graph.nodes:
            if "val" in node.meta:
                node.meta["example_value"] = node.meta.pop("val")
        return fx.GraphModule(
            module, module.graph
        )  # without the tracer's notes, which key no cache

    def guards(self, sizes: Sequence[Any]) -> str:
        """What all that was traced and compiled so far assumes of `sizes`."""
        return self._shapes.produce_guards_expression(sizes, ignore_static=False) or "True"


assume: Callable[[Any], None] = torch._check


def satisfies(sizes: Sequence[int], guards: str) -> bool:
    code, names = _parsed(guards, len(sizes))
    known = {"L": dict(zip(names, sizes, strict=True))}
    return bool(eval(code, symbolic_shapes.SYMPY_INTERP, known))


@functools.cache
def _parsed(guards: str, count: int) -> tuple[Any, list[str]]:
    return compile(guards, "<guards>", "eval"), [f"t{at}" for at in range(count)]


def serialized(compiled: Any) -> bytes | None:
    """None if torch's own caches would not keep it either."""
    can_be = getattr(compiled, "serialize", None) and compiled.serialize() is not None
    return Bundle.serialize_compile_artifacts(Bundle(compiled)) if can_be else None


WRAPPER_BUILD = {"cpp_wrapper_build_separate": True, "aot_inductor.compile_wrapper_opt_level": "O0"}
"""A step's wrapper only calls kernels, and optimizing it would take minutes."""


def deserialized(code: bytes) -> Callable[..., Any]:
    """Inductor finds the built wrapper only under the settings that it was built with."""
    with inductor_config.patch(WRAPPER_BUILD):
        return Bundle.deserialize_compile_artifacts(code).compiled_fn  # type: ignore[no-any-return]


def caches_are_on() -> bool:
    return bool(inductor_config.fx_graph_cache and not inductor_config.force_disable_caches)


def inductor_settings() -> Mapping[str, Any]:
    return inductor_config.save_config_portable(ignore_private_configs=False)
