"""Random programs give eager's results. FXCAST_PROGRAMS=N tries N of them, from a new seed."""

import os

import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from fxcast.passes.pipeline import PASS_NAMES
from tests import programs
from tests.eager import (
    BF16,
    FP16,
    FP32,
    ONE_BF16_ROUNDING,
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
    assert_same(got[:2], want[:2])
    # Gradients are sums, and AOTAutograd takes them in another order than eager.
    assert_same(got[2:], want[2:], ONE_BF16_ROUNDING)
    assert [y.stride() for y in got[:2]] == [y.stride() for y in want[:2]]
    return got


@random_programs(60)
def test_the_passes_change_no_bit(source, dtype, trains, ambient):
    program = programs.define(source)

    def results(**settings):
        def traced(*inputs):
            return Traced(program, *inputs, **settings).result

        return compare(traced, program, programs.inputs(dtype, trains), ambient)

    assert_same(results(emulated=[BF16, FP16]), results(disable=PASS_NAMES))


@random_programs(10)
def test_strict_numerics_change_no_bit(source, dtype, trains, ambient):
    program = programs.define(source)
    compiled = fxcast_compile(program, numerics="strict", fullgraph=True)
    compare(compiled, program, programs.inputs(dtype, trains), ambient)
