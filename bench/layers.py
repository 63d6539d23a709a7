"""The layers on which 8-bit products are measured, and the ways to run them."""

import copy
import types
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HEAD = 128


class GatedMLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class LlamaBlock(nn.Module):
    """Causal attention with rotary positions and 4 queries for each key, and a gated MLP."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 4, bias=False) for _ in range(2))
        self.mlp = GatedMLP(width, hidden)
        angles = torch.arange(4096.0)[:, None] * 1e4 ** -torch.linspace(0, 1, _HEAD // 2)
        self.cos, self.sin = (nn.Buffer(f(angles).repeat(1, 2)) for f in (torch.cos, torch.sin))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        q, k, v = (
            f(h).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = self._rotated(q), self._rotated(k)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.mlp(x + self.o(seen.transpose(1, 2).flatten(2)))

    def _rotated(self, x: Tensor) -> Tensor:
        tokens, (low, high) = x.shape[2], x.chunk(2, -1)
        return (x * self.cos[:tokens] + torch.cat([-high, low], -1) * self.sin[:tokens]).to(x.dtype)


def with_torchao(model: nn.Module, codes: str, scaling: str, trains: bool = True) -> nn.Module:
    """A copy of `model` whose linear layers are torchao's."""
    from torchao import float8, quantization

    model = copy.deepcopy(model)
    if codes == "e4m3":
        config = float8.Float8LinearConfig.from_recipe_name(f"{scaling}wise")
        return float8.convert_to_float8_training(model, config=config)
    if trains:
        from torchao.prototype.quantized_training import int8_mixed_precision_training

        quantization.quantize_(model, int8_mixed_precision_training(module_swap=True))
    else:
        quantization.quantize_(
            model.bfloat16(), quantization.Int8DynamicActivationInt8WeightConfig()
        )
    return model


def _call(model: nn.Module, x: Tensor) -> Tensor:
    return model(x)


def stepper(
    model: nn.Module, x: Tensor, trains: bool, autocasts: bool = True, **how: object
) -> Callable[[], Tensor]:
    """One step under bf16 autocast. `how` are the arguments of `torch.compile`."""
    # Its own code, since Dynamo's giving up on a frame would hold for every contender.
    own = types.FunctionType(_call.__code__.replace(), globals())
    compiled = torch.compile(own, dynamic=False, **how)
    x, seed = x.detach().requires_grad_(trains), torch.randn_like(x)

    def step() -> Tensor:
        with (
            torch.set_grad_enabled(trains),
            torch.autocast(x.device.type, torch.bfloat16, autocasts),
        ):
            y = compiled(model, x)
        if trains:
            model.zero_grad()
            x.grad = None
            y.backward(seed)
        return y

    return step
