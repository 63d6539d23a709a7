"""Times kept weights beside frozen Inductor and other peers: python -m bench.serving [MODEL ...]

The weights are frozen, and each call has its own autocast region, under `inference_mode`. "layers"
is a model's blocks cut down to their products, and "block" a Llama block of Llama-3-8B's size.
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import replace

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bench.contenders import CONTENDERS, Contender
from bench.layers import LlamaBlock
from bench.settings import describe_machine, keep_freed_memory
from bench.timing import measure
from bench.workloads import Workload

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = (1, 1), (16, 1), (1, 128)

Case = tuple[nn.Module, dict[str, Tensor]]
"""A model, and its inputs by their labels."""


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, **arguments: object) -> None:
        super().__init__()
        self.model, self.arguments = model, arguments

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, **self.arguments)[0]


class _Layers(nn.Module):
    """Each product of a model's blocks, on rows of its own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        blocks = next(one for one in model.modules() if isinstance(one, nn.ModuleList))
        linears = [one for one in blocks.modules() if isinstance(one, nn.Linear)]
        # Each in a module of its own, or those with the same rows would become one product.
        self.layers = nn.ModuleList(map(nn.Sequential, linears))
        self.depths = [one.in_features for one in linears]

    def forward(self, x: Tensor) -> Tensor:
        rows = {depth: x[:, :depth].contiguous() for depth in sorted(set(self.depths))}
        pairs = zip(self.layers, self.depths, strict=True)
        return torch.cat([layer(rows[depth])[:, :16] for layer, depth in pairs])


def _language_model(name: str, shapes: tuple[tuple[int, int], ...] = _TOKENS) -> Case:
    is_causal = "bert" not in name.rpartition("/")[2]
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    model = kind.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(name)(nn.Module.__doc__).input_ids
    )
    inputs = {f"{b} x {t}": ids.repeat(b)[: b * t].view(b, t).clone() for b, t in shapes}
    return _Logits(model, **({"use_cache": False} if is_causal else {})), inputs


def _layers(name: str) -> Case:
    model = _Layers(_with_linears(_language_model(name)[0]))
    depth = max(model.depths)
    return model, {f"{rows} rows": torch.randn(rows, depth).bfloat16() for rows in (1, 16, 128)}


def _resnet() -> Case:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return model, {f"{count} images": torch.randn(count, 3, 224, 224) for count in (1, 8)}


def _block() -> Case:
    return LlamaBlock(4096, 14336), {f"{b} x {t}": torch.randn(b, t, 4096) for b, t in _TOKENS}


_CASES: dict[str, Callable[[], Case]] = {
    "distilgpt2": lambda: _language_model("distilbert/distilgpt2"),
    "smollm2": lambda: _language_model(_SMOL),
    "bert": lambda: _language_model("google-bert/bert-base-uncased", ((1, 16), (1, 128), (8, 128))),
    "resnet": _resnet,
    "distilgpt2-layers": lambda: _layers("distilbert/distilgpt2"),
    "smollm2-layers": lambda: _layers(_SMOL),
    "block": _block,
}


def _with_linears(model: nn.Module) -> nn.Module:
    """torchao does not know GPT-2's own kind of layer."""
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if isinstance(old, Conv1D):
                new = nn.Linear(*old.weight.shape, device="meta")
                new.weight, new.bias = nn.Parameter(old.weight.T.contiguous(), False), old.bias
                setattr(parent, name, new)
    return model


def _in_bf16(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).bfloat16()


def _with_torchao(model: nn.Module) -> nn.Module:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def converts(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and not name.endswith("lm_head")

    model = _with_linears(_in_bf16(model))
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False), converts)
    return model


_PEERS: dict[str, tuple[Contender, Callable[[nn.Module], nn.Module] | None]] = {
    "frozen": (CONTENDERS["frozen"], None),
    "keep": (Contender("fxcast", {"weights": "keep"}), None),
    "int8": (Contender("fxcast", {"weights": "int8"}), None),
    "int8+matmul": (Contender("fxcast", {"weights": "int8", "matmul": "int8"}), None),
    "torchao": (CONTENDERS["frozen"], _with_torchao),
    "bf16-model": (CONTENDERS["eager fp32"], _in_bf16),
    "eager": (CONTENDERS["eager"], None),
}


def _step(name: str, model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    contender, convert = _PEERS[name]
    if x.is_cuda and (contender.backend or convert):
        options = {**contender.options, "triton.cudagraphs": True}
        contender = replace(contender, backend=contender.backend or "inductor", options=options)
    given = x.bfloat16() if convert and x.is_floating_point() else x
    workload = Workload(convert(model) if convert else model, lambda call: call(given))
    return torch.inference_mode()(contender.stepper(workload, x.device.type))


def _compare(model: nn.Module, x: Tensor, names: list[str]) -> None:
    torch.compiler.reset()
    steps = {name: _step(name, model, x) for name in names}
    exact = model(x.float() if x.is_floating_point() else x)
    errors = {name: (step().float() - exact).norm() / exact.norm() for name, step in steps.items()}
    if isinstance(model, _Layers):
        as_int8 = sum(one.numel() for one in model.parameters())
        steps["reading int8"] = torch.ones(as_int8 // 4, device=x.device).sum
    timings = measure(steps, rounds=41, budget=2)
    for name, timing in timings.items():
        gain = timings[names[0]].median / timing.median
        error = f"   error {errors[name]:.1e}" if name in errors else ""
        print(f"  {name:13}{timing!s:>16}{gain:7.2f}x{error}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=[[], *_CASES], metavar="MODEL")
    parser.add_argument("--contenders", nargs="+", choices=_PEERS, default=list(_PEERS))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    torch._dynamo.config.recompile_limit = 64
    print(describe_machine(arguments.device))
    for name in arguments.models or [
        one for one in _CASES if one != "block" or arguments.device != "cpu"
    ]:
        model, inputs = _CASES[name]()
        model.to(arguments.device).eval().requires_grad_(False)
        for label, x in inputs.items():
            print(f"{name}, {label}", flush=True)
            _compare(model, x.to(arguments.device), arguments.contenders)


if __name__ == "__main__":
    main()
