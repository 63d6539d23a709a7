"""Random programs give eager's results. FXCAST_PROGRAMS=N tries N of them, from a new seed."""

import os

import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from tests import programs
from tests.eager import (
    BF16,
    FP16,
    FP32,
    amp,
    assert_same,
    fxcast_compile,
    no_weight_cache,
    outputs_and_gradients,
)
from tests.tracing import Traced

ASKED = int(os.environ.get("FXCAST_PROGRAMS", 0))


def random_programs(count):
    return lambda test: settings(
        max_examples=ASKED or count,
        derandomize=not ASKED,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # each try is a compilation, too slow to shrink by
    )(
        given(
            programs.programs(), st.sampled_from([FP32, BF16, FP16]), st.booleans(), st.booleans()
        )(test)
    )


def compare(compiled, program, inputs, ambient):
    def region():
        return amp(enabled=ambient)

    try:
        with no_weight_cache():
            want = outputs_and_gradients(program, inputs, region)
    except RuntimeError as error:
        # Eager refuses to concatenate one 16-bit dtype in a region of the other.
        assume("autocast::prioritize" not in str(error))
        raise
    torch.compiler.reset()
    got = outputs_and_gradients(compiled, inputs, region)
    assert_same(got, want)
    assert [y.stride() for y in got[:2]] == [y.stride() for y in want[:2]]


@random_programs(60)
def test_the_passes_change_no_bit(source, dtype, trains, ambient):
    program = programs.define(source)

    def through_passes(*inputs):
        return Traced(program, *inputs, emulated=[BF16, FP16]).result

    compare(through_passes, program, programs.inputs(dtype, trains), ambient)


@random_programs(10)
def test_strict_numerics_change_no_bit(source, dtype, trains, ambient):
    program = programs.define(source)
    compiled = fxcast_compile(program, numerics="strict", fullgraph=True)
    compare(compiled, program, programs.inputs(dtype, trains), ambient)
