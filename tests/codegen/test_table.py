"""The table of products, and the manual's copy of it."""

import itertools

import pytest

from fxcast.codegen.products import hardware
from fxcast.codegen.products.table import EMULATION, TABLE, Right, kernel_for
from fxcast.codegen.quant.scheme import ROW_SCHEMES, Scheme, scheme_for
from tests.eager import BF16, FP16
from tests.edited import ROOT

DEVICES = {
    "Blackwell GPUs (B200)": hardware.BLACKWELL,
    "Hopper GPUs (H100)": hardware.H100,
    "Ada GPUs (L4)": hardware.ADA,
    "Ampere GPUs (A100)": hardware.AMPERE,
    "CPUs with AMX, VNNI or AVX2": hardware.AVX2_CPU,
}
COLUMNS = [("e4m3", "row"), ("e4m3", "block"), ("int8", "row"), ("mxfp8", "row")]


@pytest.mark.parametrize("name", DEVICES)
def test_the_manual_shows_the_table(name):
    schemes = (scheme_for(*column) for column in COLUMNS)
    kernels = (kernel_for(DEVICES[name], one, one).name for one in schemes)
    assert f"| {name} | {' | '.join(kernels)} |" in (ROOT / "docs/matmul.md").read_text()


@pytest.mark.parametrize("device", [hardware.PLAIN_CPU, hardware.AMX_CPU, hardware.OTHER_GPU])
def test_any_device_can_read_any_kept_codes(device):
    for dtype, name, is_rotated, rows in itertools.product(
        (BF16, FP16), ROW_SCHEMES, (False, True), (1, 9)
    ):
        schemes = Scheme.plain(dtype), scheme_for(name) if is_rotated else ROW_SCHEMES[name]
        assert kernel_for(device, *schemes, Right.KEPT, rows, 1 << 20) is not EMULATION


def test_no_row_is_hidden_by_an_earlier_one():
    for kernel in TABLE:
        device = hardware.Hardware("a device", kernel.needs)
        pairs = itertools.product(kernel.left, kernel.right)
        assert any(kernel_for(device, *pair, kernel.takes, 99, 64) is kernel for pair in pairs)
