"""Reads a loss, its head and the steps between them out of Dynamo's graph, in any spelling."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymFloat, SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fxcast.passes import compat
from fxcast.passes.graph.calls import linear_operands
from fxcast.passes.graph.effects import is_view
from fxcast.passes.graph.nodes import example, same_sizes
from fxcast.passes.graph.origin import call_name

_CASTS = ("float", "to", "type", "type_as", "half", "bfloat16", "contiguous", "clone")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as")
_TRANSPOSES = ("transpose", "permute", "movedim", "moveaxis", "swapaxes", "getattr")
_MOST_STEPS = 32


@dataclass(frozen=True)
class Layer:
    call: fx.Node
    x: fx.Node
    weight: fx.Node
    is_transposed: bool
    """Whether the weight has a column for each class."""
    bias: fx.Node | None

    @property
    def operands(self) -> list[fx.Node]:
        return [one for one in (self.x, self.weight, self.bias) if one]


@dataclass(frozen=True)
class Logits:
    """How a value follows from the layer's products. `scale` and `cap` are those of `Softmax`."""

    scale: float = 1.0
    cap: float = 0.0
    slices: tuple[fx.Node, ...] = ()
    """The calls that have picked some of the rows."""
    class_dim: int = -1
    is_log: bool = False
    """Whether they have been through `log_softmax`."""


@dataclass(frozen=True)
class Loss:
    call: fx.Node
    logits: fx.Node
    target: fx.Node
    class_dim: int = 1
    takes_logs: bool = False
    class_weights: fx.Node | None = None
    ignore_index: int | None = None
    smoothing: float = 0.0
    reduction: str = "none"
    sign: int = 1


def loss_of(call: fx.Node) -> Loss | None:
    if call.target in (torch.gather, "gather"):
        return _gathered(call)
    if call.target not in (F.cross_entropy, F.nll_loss):
        return None
    given = _arguments_of(call)
    numbers = _number(given["ignore_index"]), _number(given.get("label_smoothing", 0.0))
    if None in numbers or given["size_average"] is not None or given["reduce"] is not None:
        return None
    if example(given["target"]).dtype != torch.int64 or not 0 <= numbers[1] <= 1:
        return None
    how = given["weight"], *numbers, given["reduction"]
    return Loss(call, given["input"], given["target"], 1, call.target is F.nll_loss, *how)


def _arguments_of(call: fx.Node) -> dict[str, Any]:
    """Of a function that is written in Python."""
    assert callable(call.target)
    bound = inspect.signature(call.target).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _gathered(call: fx.Node) -> Loss | None:
    given: Any = dict(zip(("input", "dim", "index"), call.args, strict=False)) | dict(call.kwargs)
    source, dim, index = given["input"], given["dim"], given["index"]
    if not (isinstance(dim, int) and example(source).dim() > 1):
        return None
    shape = list(example(source).shape)
    shape[dim] = 1
    fits = same_sizes(shape, example(index).shape) and example(index).dtype == torch.int64
    return Loss(call, source, index, dim, True, sign=-1) if fits else None


def layer_before(node: fx.Node) -> Layer | None:
    for _ in range(_MOST_STEPS):
        if layer := _layer_of(node):
            return layer
        sources = [one for one in node.all_input_nodes if isinstance(example(one), Tensor)]
        if not sources:
            break
        node = sources[0]
    return None


def _layer_of(call: fx.Node) -> Layer | None:
    if not (operands := linear_operands(call)):
        return None
    x, weight, bias = operands
    layer = Layer(call, x, weight, call.target is not F.linear, bias)
    has_a_row = not layer.bias or same_sizes(example(layer.bias).shape, example(call).shape[-1:])
    is_plain = example(layer.weight).dim() == 2 <= example(layer.x).dim()
    return layer if has_a_row and is_plain else None


def logits_after(layer: Layer) -> dict[fx.Node, Logits]:
    """The layer's result, and each value that follows from it by known steps."""
    found, pending = {layer.call: Logits()}, [layer.call]
    while pending:
        source = pending.pop()
        for user in source.users:
            if logits := _step(user, source, found[source], example(layer.call).dtype):
                found[user] = logits
                pending.append(user)
    return found


def _step(call: fx.Node, source: fx.Node, logits: Logits, dtype: torch.dtype) -> Logits | None:
    before, after, name = example(source), example(call), call_name(call)
    if not isinstance(after, Tensor) or not (compat.is_torchs_own_call(call) or name == "getattr"):
        return None
    if after.device != before.device or after.dtype not in (dtype, torch.float32):
        return None
    if name in ("mul", "truediv", "div", "tanh"):
        return _pointwise(call, source, logits)
    if not call.args or call.args[0] is not source:
        return None
    if name in _CASTS:
        return logits
    if name == "log_softmax":
        dim = call.args[1] if call.args[1:] else call.kwargs.get("dim")
        is_of_classes = isinstance(dim, int) and (dim - logits.class_dim) % after.dim() == 0
        return replace(logits, is_log=True) if is_of_classes else None
    if logits.class_dim != -1 or after.dim() < 2:
        return None
    if name in _TRANSPOSES:
        order = [0, -1, *range(1, before.dim() - 1)]
        moved = [of[dim] for of in (before.shape, before.stride()) for dim in order]
        is_moved = is_view(call) and same_sizes(moved, (*after.shape, *after.stride()))
        return replace(logits, class_dim=1) if is_moved else None
    if not same_sizes(after.shape[-1:], before.shape[-1:]):
        return None
    if (
        name == "getitem"
        and is_view(call)
        and same_sizes(after.stride()[-1:], before.stride()[-1:])
    ):
        return replace(logits, slices=(*logits.slices, call))
    return logits if name in _RESHAPES and after.dtype == before.dtype else None


def _pointwise(call: fx.Node, source: fx.Node, logits: Logits) -> Logits | None:
    name, others = call_name(call), [one for one in call.args if one is not source]
    if call.kwargs or logits.is_log:
        return None
    if name == "tanh":
        return None if logits.cap else replace(logits, cap=1.0)
    number = _number(others[0]) if len(others) == 1 else None
    if number is None or not 0 < number < math.inf or (name != "mul" and call.args[1] is source):
        return None
    factor = number if name == "mul" else 1 / number
    if logits.cap:
        return replace(logits, cap=logits.cap * factor)
    return replace(logits, scale=logits.scale * factor)


def _number(argument: Any) -> Any:
    """None if it is no number that is known now. A dynamic one gets a guard."""
    number = example(argument) if isinstance(argument, fx.Node) else argument
    if isinstance(number, SymInt | SymFloat):
        return None if number.node.hint is None else guard_scalar(number)
    return number if isinstance(number, int | float) else None
