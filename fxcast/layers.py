"""The linear layers of a model, for `shrink`, `save` and `load`."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxcast.passes.graph.roles import is_head, is_named_head
from fxcast.passes.runtime.kept_ops import STACK_MULTIPLE
from fxcast.passes.weights.coded import Coded
from fxcast.passes.weights.shrunk import ShrunkWeight, View


@dataclass(eq=False)
class Layer:
    """One weight, which several modules may share."""

    name: str
    modules: list[nn.Module]
    """The linear layers that apply it."""
    holders: list[tuple[nn.Module, str]]
    """Each place that it has in the model, such as in a tied embedding."""
    is_head: bool
    is_router: bool
    key: str = "weight"
    """Its name in those layers. Any other stands for stacked experts."""

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.modules[0].get_parameter(self.key)
        return weight

    @property
    def is_linear(self) -> bool:
        return isinstance(self.modules[0], nn.Linear)

    @property
    def is_transposed(self) -> bool:
        return bool(getattr(self.modules[0], "is_transposed", True)) and not self.is_linear

    @property
    def shape(self) -> tuple[int, int]:
        """That of `matrix`."""
        depth = self.weight.shape[-2 if self.is_transposed else -1]
        return self.weight.numel() // depth, depth

    @property
    def matrix(self) -> Tensor:
        """With a row for each output, of one expert after another."""
        return (self.weight.mT if self.is_transposed else self.weight).flatten(0, -2)

    def shrunk(self, coded: Coded, dtype: torch.dtype) -> nn.Parameter:
        shown = View(*self.shape, dtype, self.is_transposed, tuple(self.weight.shape[:-2]))
        with torch.inference_mode(False):
            return nn.Parameter(ShrunkWeight(coded.laid_out(), shown), requires_grad=False)

    def install(self, coded: Coded, dtype: torch.dtype) -> None:
        weight = self.shrunk(coded, dtype)
        for module, name in self.holders:
            module.register_parameter(name, weight)


def bare_model(model: object, function: str) -> nn.Module:
    """What `function` was given, without the wrappers of DDP and `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"fxcast.{function} takes an nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare_model(model.module, function)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else bare_model(inner, function)


def is_adapter(name: str) -> bool:
    return any(part.startswith("lora_") for part in name.split("."))


def layers_of(model: nn.Module) -> list[Layer]:
    holders: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
    applying: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    layers = []
    for name, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(parameter)].append((module, key))
            if key == "weight" and _is_linear(module, parameter):
                applying[id(parameter)][name] = module
            elif _is_stack(module, parameter) and len(places := holders[id(parameter)]) == 1:
                layers.append(Layer(name, [module], places, False, False, key))
    for number, named in applying.items():
        name, module = next(iter(named.items()))
        weight = module.get_parameter("weight")
        outputs = weight.shape[0 if isinstance(module, nn.Linear) else 1]
        roles = is_named_head(name) or is_head(weight, outputs, [model]), _is_router(model, name)
        layers.append(Layer(name, list(named.values()), holders[number], *roles))
    return layers


def _is_linear(module: nn.Module, weight: Tensor) -> bool:
    """GPT-2's `Conv1D` is a linear layer with a transposed weight."""
    is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    return is_linear and _holds_matrices(weight, 2)


def _is_stack(module: nn.Module, weight: Tensor) -> bool:
    """Only transformers' experts say which way round their matrices are."""
    is_transposed = getattr(module, "is_transposed", None)
    if not (hasattr(module, "num_experts") and isinstance(is_transposed, bool)):
        return False
    return _holds_matrices(weight, 3) and weight.shape[1 + is_transposed] % STACK_MULTIPLE == 0


def _holds_matrices(weight: Tensor, rank: int) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.layout == torch.strided
    is_known = is_plain or isinstance(weight, ShrunkWeight)
    return is_known and weight.dim() == rank and weight.is_floating_point() and weight.numel() > 0


def _is_router(model: nn.Module, name: str) -> bool:
    """No graph shows here what it decides, so its place must."""
    parent = model.get_submodule(name.rpartition(".")[0])
    return "router" in name.split(".")[-2:] or hasattr(parent, "experts")
