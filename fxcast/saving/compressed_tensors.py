"""How the library compressed-tensors names and describes a linear layer's codes."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.formats import E4M3
from fxcast.codegen.quant.nibbles import BLOCK, PER_WORD
from fxcast.passes.weights.coded import Coded

_LAYOUTS = {"int4": "pack-quantized", "int8": "int-quantized", "e4m3": "float-quantized"}

SUFFIXES = ("_packed", "_scale", "_shape", "_zero_point", "_g_idx", "_factors", "_means")
"""What may follow a weight's name. The last two are fxcast's own."""

OF_ACTIVATIONS = (
    "input_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "k_scale",
    "v_scale",
)
"""Products here find the scales of their rows anew."""


def tensors_of(coded: Coded, depth: int) -> dict[str, Tensor]:
    """By suffix."""
    named = {"_scale": coded.scales, "_factors": coded.factors, "_means": coded.means}
    if coded.has_words:
        named |= {"_packed": coded.codes, "_shape": torch.tensor([len(coded.codes), depth])}
    else:
        named[""] = coded.codes
    return {suffix: one for suffix, one in named.items() if one is not None}


def weight_from(read: Callable[[str], Tensor | None], rows: int, depth: int) -> Coded | Tensor:
    """The codes that `read` gives by suffix. If no product here takes their scales, the values."""
    scales, words, zero_points = read("_scale"), read("_packed"), read("_zero_point")
    if zero_points is not None and zero_points.float().any():
        raise ValueError("has zero points, and only symmetric codes are read")
    codes = read("") if words is None else words
    if scales is None or codes is None:
        raise ValueError("lacks its codes or its scales")
    stated = codes.shape if words is None else read("_shape")
    if (shape := [] if stated is None else list(map(int, stated))) != [rows, depth]:
        raise ValueError(f"has the shape {shape}, but the model's has {[rows, depth]}")
    scales = scales if scales.dim() == 2 else scales.reshape(-1, 1)
    is_4_bit = words is not None and words.shape == (rows, -(-depth // PER_WORD))
    if words is not None and words.dtype == torch.int32 and words.shape == (rows, -(-depth // 4)):
        codes, is_4_bit = (words.view(torch.uint8) ^ 128).view(torch.int8)[:, :depth], False
    known = (torch.int32,) if is_4_bit else (torch.int8, E4M3.dtype)
    if codes.dtype not in known or scales.itemsize == 1:
        raise ValueError("is in a format other than int4, int8 and e4m3 with float scales")
    groups = read("_g_idx")
    if groups is None and not is_4_bit and scales.shape in ((rows, 1), (1, 1)):
        scales = scales.float().expand(rows, 1).contiguous()
        return Coded(codes.contiguous(), scales, read("_factors"), read("_means"))
    if (
        groups is None
        and is_4_bit
        and len(scales) in (1, rows)
        and depth % (BLOCK * scales.shape[1]) == 0
    ):
        scales = scales.expand(rows, -1).repeat_interleave(depth // BLOCK // scales.shape[1], 1)
        return Coded(codes, scales)
    values = Coded(codes, scales.new_ones(rows, 1)).values()[:, :depth]
    each_row = torch.arange(rows) // _block(rows, len(scales))
    each_column = (
        torch.arange(depth) // _block(depth, scales.shape[1]) if groups is None else groups
    )
    return values * scales[each_row][:, each_column.long()]


def _block(size: int, count: int) -> int:
    """Blocks that leave a part over are powers of two."""
    return size // count if size % count == 0 else 1 << (-(-size // count) - 1).bit_length()


def config_for(formats: Mapping[str, str], others: Collection[str], prefix: str) -> dict[str, Any]:
    """The "quantization_config" for the layers with these formats, and those without any.

    Another class may open the folder, with or without `prefix` before the names.
    """

    def pattern(name: str) -> str:
        return rf"re:({re.escape(prefix)}\.)?{re.escape(name.removeprefix(f'{prefix}.'))}$"

    groups = {}
    for number, format in enumerate(dict.fromkeys(formats.values())):
        blocks = {"strategy": "group", "group_size": BLOCK} if format == "int4" else {}
        groups[f"group_{number}"] = {
            "targets": [pattern(name) for name, one in formats.items() if one == format],
            "format": _LAYOUTS[format],
            "weights": {
                "num_bits": 4 if format == "int4" else 8,
                "type": "float" if format == "e4m3" else "int",
                "symmetric": True,
                "strategy": "channel",
                **blocks,
            },
        }
    layouts = {one["format"] for one in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(map(pattern, others)),
    }
