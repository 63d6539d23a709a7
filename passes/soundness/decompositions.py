"""Which decompositions the tracer may use. An op that is left whole runs in ATen, as in eager.

decompositions.txt names the ops whose decompositions were checked. Any other is not used.
"""

import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from fxcast.passes.compat import OpOverload, aten
from fxcast.passes.decision import Decision
from fxcast.passes.soundness import compat
from fxcast.passes.verdicts import Verdict

# Running such an op again, even on fake tensors, would add a symbol or a draw to the trace.
_NOT_REPEATABLE = (
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
)


@functools.cache
def checked_ops() -> frozenset[str]:
    text = resources.files(__package__).joinpath("decompositions.txt").read_text(encoding="utf-8")
    return frozenset(text.split())


def name_of(op: OpOverload) -> str:
    return str(op.overloadpacket).removeprefix("aten.")


def is_torchs(decomposition: Callable[..., Any]) -> bool:
    """Another library, such as torchao, answers for the decompositions that it adds."""
    function = decomposition.func if isinstance(decomposition, functools.partial) else decomposition
    return str(getattr(function, "__module__", "torch.")).startswith("torch.")


def decompose(
    report: Callable[[Decision], None],
    op: OpOverload,
    decomposition: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """What `decomposition` gives, or NotImplemented where that would differ from eager."""
    why = _objection(op, decomposition, args, kwargs)
    if why is None:
        result = decomposition(*args, **kwargs)
        if result is NotImplemented or not _changes_a_dtype(
            op, decomposition, args, kwargs, result
        ):
            return result
        why = "its decomposition gives another dtype"
    report(Decision(Verdict.DECLINED, "not decomposed", why, name_of(op)))
    return NotImplemented


def _objection(
    op: OpOverload, decomposition: Callable[..., Any], args: Any, kwargs: Any
) -> str | None:
    if is_torchs(decomposition) and name_of(op) not in checked_ops():
        return "fxcast has not checked its decomposition"
    if op is aten.addmm.default and kwargs.get("beta", 1) == 0:
        return "its decomposition would read a bias that beta=0 ignores"
    if op is aten.round.decimals:
        return "its decomposition multiplies where eager divides"
    if op in (aten.searchsorted.Scalar, aten.bucketize.Scalar):
        return "its decomposition rounds the number to fp32"
    return None


def _changes_a_dtype(
    op: OpOverload, decomposition: Callable[..., Any], args: Any, kwargs: Any, result: Any
) -> bool:
    """torch's references promote by one shared rule. Inductor's own each do it by hand."""
    if not compat.is_inductors_own(decomposition) or any(tag in op.tags for tag in _NOT_REPEATABLE):
        return False
    with compat.disable_proxy_modes_tracing():
        expected = op(*args, **kwargs)
    pairs = zip(compat.tree_leaves(result), compat.tree_leaves(expected), strict=False)
    return any(
        isinstance(got, Tensor) and isinstance(want, Tensor) and got.dtype != want.dtype
        for got, want in pairs
    )
