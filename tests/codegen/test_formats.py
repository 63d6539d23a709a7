import itertools

import pytest
import torch

from fxcast.codegen.formats import FORMATS, format_of, is_exact, is_fp8
from tests.codegen.oracle import hard_inputs


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_record_agrees_with_torch(format):
    info = torch.finfo(format.dtype)
    assert format_of(format.dtype) is format
    assert (format.bits, format.largest, format.smallest_normal) == (info.bits, info.max, info.tiny)


def test_a_cast_is_exact_when_every_value_survives():
    for source, target in itertools.product(FORMATS[1:], FORMATS):
        values = hard_inputs(source.dtype)
        if source.bits == 32:
            values = values[::1001]
        before = values.double()
        after = values.to(target.dtype).double()
        same = (before.view(torch.int64) == after.view(torch.int64)) | before.isnan()
        assert is_exact(source.dtype, target.dtype) == same.all(), (source.name, target.name)


def test_a_dtype_without_a_record_is_never_exact():
    assert format_of(torch.int8) is None
    assert not is_exact(torch.int8, torch.float32)
    assert not is_exact(torch.float16, torch.complex64)


def test_int8_is_no_fp8():
    dtypes = (torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.int8, torch.bool, torch.bfloat16)
    assert list(map(is_fp8, dtypes)) == [True, True, False, False, False]
