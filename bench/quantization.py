"""Quantizing fp32 to e4m3 and back, beside torch ops, Inductor and, if installed, torchao."""

import importlib.util
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bench.row import Row
from bench.settings import Settings
from fxcast.codegen.formats import E4M3
from fxcast.quantization import dequantize, quantize

_ROW = 1024


def sweep(settings: Settings) -> Iterator[Row]:
    """Each size with a scale for each block, and the largest for each row and for the tensor."""
    sizes = [size for size in settings.sizes if size >= _ROW]
    for size in sizes:
        yield from _time_both_ways("block 128", size, 128, settings)
    for size in sizes[-1:]:
        yield from _time_both_ways(f"rows of {_ROW}", size, _ROW, settings)
        yield from _time_both_ways("one scale", size, size, settings)


def _quantize_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = (x.abs().amax(dim=1, keepdim=True) / E4M3.largest).clamp(min=1e-30)
    return (x / scales).to(E4M3.dtype), scales


def _dequantize_in_torch(data: Tensor, scales: Tensor) -> Tensor:
    return data.float() * scales


def _torchao_quantizer(x: Tensor) -> Callable[[], object] | None:
    if importlib.util.find_spec("torchao") is None:
        return None
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    by_row = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    how = by_row if len(x) > 1 else {}
    return lambda: hp_tensor_to_float8_dynamic(x, E4M3.dtype, LinearMMConfig(), **how)


def _time_both_ways(case: str, size: int, block: int, settings: Settings) -> Iterator[Row]:
    x = torch.randn(size // block, block, device=settings.device)
    q = quantize(x, "e4m3", block=block)
    data, scales = q.data, q.scales[:, None]
    torch.testing.assert_close(scales, _quantize_in_torch(x)[1])
    same_codes = torch.equal(data.view(torch.uint8), (x / scales).to(E4M3.dtype).view(torch.uint8))
    if not (same_codes and torch.equal(dequantize(q), _dequantize_in_torch(data, scales))):
        raise AssertionError(f"{case} differs from eager")

    torch.compiler.reset()
    encode = torch.compile(_quantize_in_torch, dynamic=False)
    decode = torch.compile(_dequantize_in_torch, dynamic=False)
    there: dict[str, Callable[[], object]] = {
        "fxcast": lambda: quantize(x, "e4m3", block=block),
        "eager": lambda: _quantize_in_torch(x),
        "Inductor": lambda: encode(x),
    }
    back: dict[str, Callable[[], object]] = {
        "fxcast": lambda: dequantize(q),
        "eager": lambda: _dequantize_in_torch(data, scales),
        "Inductor": lambda: decode(data, scales),
    }
    if torchao := _torchao_quantizer(x):
        there["torchao"], back["torchao"] = torchao, torchao().to_original_precision
    moved = x.nbytes + data.nbytes + scales.nbytes
    for name, contenders in (("quantize", there), ("dequantize", back)):
        timings = settings.measure(contenders | {"copy": settings.copier(moved)})
        yield Row("quantization", f"{name}, {case}", timings, size, moved)
