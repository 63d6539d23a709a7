"""Real architectures in small configurations. The pretrained ones are in examples/ and bench/."""

import copy

import timm
import torch
import transformers

import fxcast
from tests.eager import amp, fxcast_compile, relative_error

MOST_ERROR = 1.25
"""Of eager autocast's own, against fp32."""


def test_gpt2_generates():
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=500)
    config.bos_token_id = config.eos_token_id = None
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(500, (1, 12))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    compiled = copy.deepcopy(model)
    compiled.compile(backend="fxcast")
    with amp(), fxcast.explaining() as report:
        generated = compiled.generate(prompt, **options)

    with torch.no_grad():
        text = generated.sequences[:, :-1]
        exact = model(text).logits[0, -4:]
        with amp():
            eager = model(text).logits[0, -4:]
    error = relative_error(torch.cat(generated.logits), exact)
    assert error <= MOST_ERROR * relative_error(eager, exact)
    assert report.cast_counts()["in fxcast kernels"] >= 5 * len(report.graphs)


def test_a_resnet_block_takes_a_training_step():
    block = timm.models.resnet.BasicBlock(16, 16)
    x, target = torch.randn(2, 8, 16, 12, 12)

    def gradients(call, mixed):
        block.zero_grad()
        with amp(enabled=mixed):
            loss = torch.nn.functional.mse_loss(call(x), target)
        loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in block.parameters()])

    exact = gradients(block, False)
    error = relative_error(gradients(fxcast_compile(block, fullgraph=True), True), exact)
    assert error <= MOST_ERROR * relative_error(gradients(block, True), exact)
