"""Pretrained models at work under bf16 autocast.

The sizes are small on a CPU, because without bf16 instructions the peers take minutes otherwise.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn

transformers.logging.disable_progress_bar()

Model = Callable[..., object]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    step: Callable[[Model], Tensor]
    """Runs the model, or its compiled form, and gives a tensor to check."""
    trains: bool = False


def _batch(device: str) -> int:
    return 1 if device == "cpu" else 32


def _distilgpt2(device: str, pretrained: bool, tokens: int) -> tuple[nn.Module, Tensor]:
    if pretrained:
        name = "distilbert/distilgpt2"
        text = transformers.AutoTokenizer.from_pretrained(name)(nn.Module.__doc__).input_ids
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    else:
        text = list(nn.Module.__doc__.encode())
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return model.to(device).eval(), torch.tensor([text[:tokens]] * _batch(device), device=device)


def _resnet18(device: str, pretrained: bool) -> nn.Module:
    import timm  # it needs torchvision, which not every build of torch has

    return timm.create_model("resnet18.a1_in1k", pretrained=pretrained).to(device)


def _images(device: str, count: int, side: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count * _batch(device), 3, side, side, generator=generator).to(device)


def training(model: nn.Module, loss_of: Callable[[Model], Tensor]) -> Workload:
    def step(call: Model) -> Tensor:
        model.zero_grad()
        loss = loss_of(call)
        with torch.autocast(loss.device.type, enabled=False):
            loss.backward()
        gradients = [one.grad for one in model.parameters() if one.grad is not None]
        return torch.cat([gradient.flatten()[:1024] for gradient in gradients])

    return Workload(model, step, trains=True)


def prefill(device: str, pretrained: bool = True) -> Workload:
    """distilgpt2 reads 128 tokens."""
    model, ids = _distilgpt2(device, pretrained, 128)
    return Workload(model, lambda call: call(ids, use_cache=False).logits)


def batched_prefill(device: str, pretrained: bool = True) -> Workload:
    """distilgpt2 reads 8 times 128 tokens, and gives the logits of the last 8 of each."""
    model, ids = _distilgpt2(device, pretrained, 128 + 7 * 8)
    ids = ids.unfold(1, 128, 8).flatten(0, 1).contiguous()
    return Workload(model, lambda call: call(ids, use_cache=False, logits_to_keep=8).logits)


def decode(device: str, pretrained: bool = True) -> Workload:
    """distilgpt2 reads 32 tokens one by one, with a KV cache, in one autocast region."""
    model, ids = _distilgpt2(device, pretrained, 36)
    ids = ids[:1]
    prompts: dict[bool, object] = {}

    def step(call: Model) -> Tensor:
        mixed = torch.is_autocast_enabled(device)
        if mixed not in prompts:
            prompts[mixed] = model(ids[:, :4]).past_key_values
        cache = copy.deepcopy(prompts[mixed])
        tokens = [token.clone() for token in ids[:, 4:].split(1, dim=1)]
        return torch.cat([call(token, cache).logits for token in tokens])

    return Workload(model, step)


def gpt2_training(device: str, pretrained: bool = True) -> Workload:
    """distilgpt2's forward and backward on 16 tokens."""
    model, ids = _distilgpt2(device, pretrained, 16 if device == "cpu" else 128)

    def loss_of(call: Model) -> Tensor:
        logits = call(ids, use_cache=False).logits
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    return training(model, loss_of)


def resnet(device: str, pretrained: bool = True) -> Workload:
    """ResNet-18 classifies 4 images of 224 x 224."""
    model = _resnet18(device, pretrained).eval()
    images = _images(device, 4, 224)
    return Workload(model, lambda call: call(images))


def resnet_training(device: str, pretrained: bool = True) -> Workload:
    """ResNet-18's forward and backward on 4 images of 128 x 128."""
    model = _resnet18(device, pretrained).train()
    images = _images(device, 4, 128)
    labels = torch.arange(len(images), device=device)
    return training(model, lambda call: nn.functional.cross_entropy(call(images), labels))


def vit(device: str, pretrained: bool = True) -> Workload:
    """ViT-B/16 classifies one image of 224 x 224."""
    classifier = transformers.ViTForImageClassification
    if pretrained:
        model = classifier.from_pretrained("google/vit-base-patch16-224")
    else:
        model = classifier(transformers.ViTConfig(num_labels=1000))
    model.to(device).eval()
    images = _images(device, 1, 224)
    return Workload(model, lambda call: call(images).logits)


WORKLOADS = {
    each.__name__: each
    for each in (prefill, batched_prefill, decode, gpt2_training, resnet, resnet_training, vit)
}
