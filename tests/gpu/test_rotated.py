"""The Triton kernel for rotated int8 codes has the bits of the one quantizer."""

import itertools

import torch

from fxcast.codegen.gpu import rotated
from fxcast.codegen.quant import reference
from fxcast.codegen.quant.scheme import scheme_for
from tests.eager import BF16, FP32
from tests.gpu.fixtures import on_gpus


@on_gpus("dtype", [("A100", BF16), ("H100", FP32)], quick=[("A100", BF16)])
def test_any_size_and_layout_has_the_references_bits(gpu, dtype):
    for shape, by_column in itertools.product([(3, 5), (70, 1100)], (False, True)):
        x = (torch.randn(shape) * torch.logspace(-30, 35, shape[0])[:, None]).to(dtype)
        x[1], x[2, 4], factors = 0, torch.nan, torch.rand(shape[1])
        codes, scales = reference.quantize(x * factors, scheme_for("int8"), multiples=(32, 32))
        x = x.T.contiguous().cuda().T if by_column else x.cuda()
        got = [one.cpu() for one in rotated.quantize(x, factors.cuda(), 32)]
        torch.testing.assert_close(got[1], scales, rtol=0, atol=0, equal_nan=True)
        is_finite = scales[:, 0].isfinite()
        assert torch.equal(got[0][is_finite], codes[is_finite])
