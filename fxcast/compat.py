"""The private torch APIs that the backend uses, and nothing else."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import utils as dynamo_utils
from torch._functorch import config as aot_config
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass

from fxcast.passes.compat import tracing_like_eager


def inductor_option_names() -> list[str]:
    return torch._inductor.list_options()


def inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The config that stock Inductor derives from `torch.compile`'s arguments, checked by it."""
    return torch._TorchCompileInductorWrapper(mode, options, dynamic=None).config


def is_compiled(function: object) -> bool:
    """Whether `function` came from `torch.compile`, or is a module compiled in place."""
    return (
        isinstance(function, torch._dynamo.OptimizedModule)
        or getattr(function, "_compiled_call_impl", None) is not None
        or hasattr(function, "get_compiler_config")
    )


def uses_cuda_graphs(patches: Mapping[str, Any]) -> bool:
    return bool(patches.get("triton.cudagraphs", inductor_config.triton.cudagraphs))


def is_restart(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def keep_dynamo_out_of_the_weight_cache() -> None:
    """Have Dynamo run each op on its fake tensors with eager's weight cache off, from now on.

    It holds the GIL while it waits for that cache's lock. Another thread under autocast may hold
    the lock and wait for the GIL, and then the process hangs. Dynamo traces before it calls a
    backend, so this cannot be limited to our own compilations.
    """
    run_node = dynamo_utils.run_node

    def run_uncached(*args: Any, **kwargs: Any) -> Any:
        was_enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return run_node(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(was_enabled)

    dynamo_utils.run_node = run_uncached


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class _Hook(CustomGraphPass):
    """Our passes as one of Inductor's custom passes, after any that the user has there."""

    def __init__(self, run: Callable[[fx.Graph], None], key: str, theirs: Any) -> None:
        self.run, self.key = run, key
        self.theirs = theirs if isinstance(theirs, list | tuple) else [theirs] if theirs else []

    def __call__(self, graph: fx.Graph) -> None:
        for each in (*self.theirs, self.run):
            each(graph)

    def uuid(self) -> Any:
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.theirs]
        return None if None in keys else (self.key, *keys)

    def __deepcopy__(self, memo: object) -> "_Hook":
        return self  # Inductor copies its config, and a copy would record into a copied report


def _keeping_round_trips() -> contextlib.AbstractContextManager[object]:
    """Before 2.14, the C++ backend skips round trips through 16 bits, even when told not to."""
    if torch.__version__ >= "2.14":
        return contextlib.nullcontext()
    from torch._inductor.codegen.cpp import CppKernel

    return mock.patch.object(CppKernel, "cache_dtype_convert", lambda *_: None)


def compile_with_inductor(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    patches: Mapping[str, Any],
    *,
    cache_key: str,
    on_joint: Callable[[fx.Graph], None],
    on_split: Callable[[str, fx.Graph], None],
    on_code: Callable[[str, str], None],
) -> Callable[..., Any]:
    """Compile `module`, calling back with the joint graph, and with each phase's graph and code.

    The callbacks are custom passes, because only those enter the key of Inductor's caches.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    phase = "forward"

    def inner_compile(*args: Any, **kwargs: Any) -> Any:
        nonlocal phase
        phase = "backward" if kwargs.get("is_backward") else "forward"
        with _keeping_round_trips():
            compiled = compile_fx_inner(*args, **kwargs)
        on_code(phase, getattr(compiled, "source_code", ""))
        return compiled

    hooks: dict[str, Callable[[fx.Graph], None]] = {
        "joint_custom_pre_pass": on_joint,
        "post_grad_custom_post_pass": lambda graph: on_split(phase, graph),
    }
    patches = dict(patches)
    for name, run in hooks.items():
        patches[name] = _Hook(run, cache_key, patches.get(name, getattr(inductor_config, name)))
    with tracing_like_eager():
        compiled: Any = compile_fx(module, inputs, inner_compile, config_patches=patches)
    return compiled  # type: ignore[no-any-return]


@contextlib.contextmanager
def running_every_pass() -> Iterator[None]:
    """Keep Inductor from skipping passes, on a cache hit or by putting the backward off."""
    with (
        inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        aot_config.patch(
            enable_autograd_cache=False,
            enable_remote_autograd_cache=False,
            force_non_lazy_backward_lowering=True,
        ),
    ):
        yield
