"""The one quantizer, against each recipe in plain torch and against the kernels."""

from dataclasses import replace

import pytest
import torch
from torch.testing._internal.common_quantized import to_mxfp

import fxcast
from fxcast.codegen.quant.reference import dequantize, quantize, rounded
from fxcast.codegen.quant.scheme import INT4, SCHEMES, WIRES, scheme_for
from tests import recipes
from tests.eager import relative_error


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


def of_all_magnitudes():
    x = torch.randn(280, 128) * torch.logspace(-150, 125, 280, base=2, dtype=torch.float64)[:, None]
    x = x.float()
    x[5], x[6, :32] = 0, -0.0
    # Largest magnitudes whose scale is a power of two, and their neighbours.
    edges = 448 * 2.0 ** torch.arange(-135, 119, dtype=torch.float64)
    edges = edges.float()[:, None].expand(-1, 128).clone()
    return torch.cat([x, edges, edges.nextafter(edges * 2), -edges.nextafter(edges * 0)])


def test_mxfp8_has_the_bits_of_torchs_reference():
    x = of_all_magnitudes()
    x[7, 3] = torch.nan
    for values in (x, x.bfloat16()):
        codes, scales = quantize(values, SCHEMES["mxfp8"])
        assert (bits(scales), bits(codes)) == tuple(map(bits, to_mxfp(values)))


@pytest.mark.parametrize("scheme", [*SCHEMES.values(), WIRES["e5m2"]], ids=str)
def test_a_block_with_an_infinity_is_not_finite(scheme):
    x = torch.ones(2, 32)
    x[0, 3] = torch.inf
    assert dequantize(*quantize(x, scheme)).isfinite().any(1).tolist() == [False, True]


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_the_wires_kernels_have_its_bits(name):
    x = of_all_magnitudes()
    codes, scales = quantize(x, WIRES[name])
    built = fxcast.quantize(x, name)
    assert (bits(built.data), bits(built.scales)) == (bits(codes), bits(scales.flatten()))


@pytest.mark.parametrize("recipe", recipes.RECIPES, ids=str)
def test_each_recipe_in_both_orientations(recipe):
    x, scheme = torch.randn(130, 200), scheme_for(*recipe, is_weight=True)
    x = x.bfloat16().float()  # sums of these are exact, in any order
    turn = recipes.rotated if scheme.hadamard else torch.clone
    want = turn(recipes.rounded(turn(x), *recipe, is_weight=True))[:, :200]
    torch.testing.assert_close(rounded(x, scheme), want.float())
    across = quantize(x.T, scheme, dim=-2)
    assert [bits(one.T) for one in across] == list(map(bits, quantize(x, scheme)))


def test_rounded_values_are_rotated_back():
    x = torch.randn(8, 100)
    x[:, 7] = 100
    schemes = SCHEMES["int8"], scheme_for("int8")
    plain, rotated = ((rounded(x, one) - x).norm() for one in schemes)
    assert 0.2 < rotated / plain < 0.35


@pytest.mark.parametrize(("ratio", "error"), [(1, 0.012), (100, 0.03), (1000, 0.055)])
def test_companded_codes_keep_small_values_beside_a_large_one(ratio, error):
    x = torch.randn(500, 128)
    x[:, 0] = ratio
    got = rounded(x, replace(SCHEMES["int8"], companded=True))
    assert relative_error(got[:, 1:], x[:, 1:]) < error


def test_int4_is_nearer_than_plain_rounding_and_keeps_what_it_can_hold():
    blocks = of_all_magnitudes()[40:280].reshape(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    plain = (blocks / step).round().clamp(-8, 7) * step
    ours, theirs = (((one - blocks) / step).norm() for one in (rounded(blocks, INT4), plain))
    assert ours < 0.98 * theirs
    held = torch.randint(-8, 8, (50, 32)).index_fill(1, torch.tensor(3), -8) * -0.375
    assert torch.equal(rounded(held, INT4), held)
    special = rounded(torch.tensor([[0.0, 0], [1, torch.inf], [torch.nan, 1]]), INT4)
    assert special[0].tolist() == [0, 0]
    assert not special[1:].isfinite().any()
