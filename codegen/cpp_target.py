"""Kernels for the CPU, as SIMD C++."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence

import torch

from fxcast.codegen import compat
from fxcast.codegen.cpu.toolchain import load_library
from fxcast.codegen.emit import Syntax, operands, statements
from fxcast.codegen.ir import MAX_LANES, Kernel, Load, cast_kernel
from fxcast.codegen.layout import Dimension
from fxcast.codegen.proofs import NO_PROOFS, Proofs

SYNTAX = Syntax(
    assign="const Floats {name} = {value};",
    load="load<{format}>({pointer} + {index}, lanes)",
    load_shared="broadcast<{format}>({pointer} + {index})",
    store="store<{format}, /*From=*/{origin}>({pointer} + i, lanes, {value}, streams);",
    constant="constant({bits:#010x} /* {value} */)",
    round="round_to<{format}, /*From=*/{origin}>({value})",
    operators={
        "add": "{} + {}",
        "sub": "{} - {}",
        "neg": "{} * -1.0f",
        "exp": "exponential({})",
        "mul": "{} * {}",
        "div": "{} / {}",
        "min": "minimum({}, {})",
        "max": "maximum({}, {})",
    },
    integer_division="/",
)

FLAGS = {
    "portable": (),
    "avx2": ("-DFXCAST_AVX2", "-mavx2", "-mf16c"),
    "avx512": ("-DFXCAST_AVX512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mf16c"),
}

_SOURCE = """\
// {kernel}
#include "direct.h"
#include "loops.h"

{preamble}

extern "C" void span(const Job<{count}>& job, int64_t begin, int64_t end) {{
  {setup}
  for_each_vector{multiple}(begin, end, [=](int64_t i, int lanes) FXCAST_LAMBDA {{
    {body}
  }});
  if (streams) finish_streaming();
}}

extern "C" void kernel(const Launch* launch) {{ run_jobs(span, launch); }}
"""

_TILES_SOURCE = """\
#include "tiles.h"

extern "C" void kernel(const fxcast::Tiling* tiling) { run_tiles(*tiling); }
"""

_max_threads: Callable[[], int] = torch.get_num_threads


def _use_one_thread() -> None:
    global _max_threads
    _max_threads = lambda: 1  # noqa: E731


# OpenMP's threads do not survive a fork, and the child would wait for them for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_use_one_thread)


def max_threads() -> int:
    """How many threads a kernel may use."""
    return _max_threads()


def preamble() -> str:
    """Brings each format's name into scope."""
    saturates = str(compat.e4m3_saturates()).lower()
    return f"using namespace fxcast;\nusing e4m3 = basic_e4m3</*kSaturates=*/{saturates}>;"


def source(kernel: Kernel, proofs: Proofs = NO_PROOFS) -> str:
    """The C++ for `kernel`, which is the same for every instruction set."""
    formats = operands(kernel)
    setup = [
        f"auto* const {name} = job.operand<{format}>({number});"
        for number, (name, format) in enumerate(formats.items())
    ]
    outputs = ", ".join(list(formats)[len(kernel.inputs) :])
    setup.append(f"const bool streams = should_stream(job.size, {outputs});")
    if kernel == cast_kernel(kernel.inputs[0], kernel.outputs[0].dtype):
        pair = ", ".join(formats.values())
        setup.append(f"begin = cast_directly<{pair}>(in0, out0, begin, end, streams);")
    return _SOURCE.format(
        kernel=kernel,
        preamble=preamble(),
        count=len(formats),
        multiple=f"</*kMultiple=*/{MAX_LANES}>" if proofs.multiple % MAX_LANES == 0 else "",
        setup="\n  ".join(setup),
        body="\n    ".join(statements(kernel, SYNTAX)),
    )


class CppKernel:
    """A kernel built for one instruction set."""

    def __init__(self, kernel: Kernel, instruction_set: str, proofs: Proofs = NO_PROOFS) -> None:
        # The one argument is a packed `Launch`: ctypes is slow to convert each of several.
        library = load_library(source(kernel, proofs), FLAGS[instruction_set])
        self._function = library.kernel
        self._function.restype = None
        self._pack = struct.Struct(f"{3 + len(operands(kernel))}q").pack
        self.span = ctypes.cast(library.span, ctypes.c_void_p).value
        self._instruction_set = instruction_set
        self._inputs = len(kernel.inputs)
        self._bytes = [
            dtype.itemsize if Load(number) in kernel.loads else 0
            for number, dtype in enumerate(kernel.inputs)
        ] + [output.dtype.itemsize for output in kernel.outputs]

    def launch(self, *tensors: torch.Tensor) -> None:
        """Runs over the inputs and then the outputs in `tensors`."""
        size = tensors[0].numel()
        if len(tensors) == 2:  # Spelled out, this saves a tenth of a small cast's time.
            job = self._pack(_max_threads(), 1, size, tensors[0].data_ptr(), tensors[1].data_ptr())
        else:
            job = self._pack(_max_threads(), 1, size, *map(torch.Tensor.data_ptr, tensors))
        self._function(job)

    def launch_group(
        self, sizes: Sequence[int], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Runs a kernel of one input and one output over every pair."""
        fields = [0] * (3 * len(inputs))
        fields[0::3] = sizes
        fields[1::3] = map(torch.Tensor.data_ptr, inputs)
        fields[2::3] = map(torch.Tensor.data_ptr, outputs)
        self._function(struct.pack(f"{2 + len(fields)}q", _max_threads(), len(inputs), *fields))

    def launch_tiled(self, dimensions: Sequence[Dimension], *tensors: torch.Tensor) -> None:
        """As `launch`, for inputs of any strides."""
        fields = [self.span, _max_threads(), len(tensors), self._inputs, len(dimensions)]
        fields += *map(torch.Tensor.data_ptr, tensors), *self._bytes
        for size, strides in dimensions:
            fields += size, *strides
        _tile_loop(self._instruction_set)(struct.pack(f"{len(fields)}q", *fields))


@functools.cache
def _tile_loop(instruction_set: str) -> Callable[[bytes], None]:
    function = load_library(_TILES_SOURCE, FLAGS[instruction_set]).kernel
    function.restype = None
    return function
