"""Kernels for GPUs, in Triton. Nothing imports Triton until one is built."""

import hashlib
import importlib.util
import linecache
import sys
import types
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from .emit import KernelUnavailableError, Syntax, operands, statements
from .formats import Format
from .ir import Kernel
from .triton_conversions import conversions, hardware_formats

# Sixteen elements a thread, which is 128 bits even of fp8.
BLOCK = 2048
# Fusing a * b + c into one instruction would skip a rounding that eager makes.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

SYNTAX = Syntax(
    assign="{name} = {value}",
    load="decode_{format}(tl.load({pointer} + {index}, mask))",
    # The product gives a constant index the shape of the mask.
    load_shared="decode_{format}(tl.load({pointer} + 0 * i + {index}, mask))",
    store="tl.store({pointer} + i, encode_{format}({value}), mask)",
    constant="tl.full(i.shape, {bits:#010x}, tl.uint32).to(tl.float32, bitcast=True)  # {value}",
    round="decode_{format}(encode_{format}({value}))",
    operators={
        "add": "{} + {}",
        "mul": "{} * {}",
        "div": "tl.div_rn({}, {})",
        "min": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
        "max": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    },
    integer_division="//",
)

_SOURCE = """\
# {kernel}
import triton
import triton.language as tl


{conversions}

@triton.jit
def compute({pointers}, i, mask):
    {body}


@triton.jit(do_not_specialize=["size"])
def kernel({pointers}, size: tl.int64):
    start = tl.program_id(0).to(tl.int64) * {block}
    i = start + tl.arange(0, {block})
    # A mask would make every access scalar, so only the last block has one.
    if start + {block} <= size:
        compute({pointers}, i, None)
    else:
        compute({pointers}, i, i < size)
"""

_GROUP_SOURCE = """

@triton.jit(do_not_specialize=["count"])
def group_kernel(jobs, count):
    # Each job is a row: its first block, its size, and the addresses of its input and output.
    block = tl.program_id(0)
    low = 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(jobs + 4 * middle) <= block
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    job = jobs + 4 * low
    start = (block - tl.load(job)) * {block}
    size = tl.load(job + 1)
    source = tl.load(job + 2)
    target = tl.load(job + 3)

    i = start + tl.arange(0, {block})
    if (start + {block} <= size) & ((source | target) % 16 == 0):
        in0 = tl.multiple_of(source.to(tl.pointer_type(tl.uint{source_bits})), 16)
        out0 = tl.multiple_of(target.to(tl.pointer_type(tl.uint{target_bits})), 16)
        compute(in0, out0, i, None)
    else:
        in0 = source.to(tl.pointer_type(tl.uint{source_bits}))
        out0 = target.to(tl.pointer_type(tl.uint{target_bits}))
        compute(in0, out0, i, i < size)
"""

_CODE_DTYPES = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def source(kernel: Kernel, hardware: Collection[Format]) -> str:
    """A module that defines `kernel`, and `group_kernel` if it can run over a group."""
    body = statements(kernel, SYNTAX)
    text = _SOURCE.format(
        kernel=kernel,
        conversions=conversions(kernel.formats, hardware),
        pointers=", ".join(operands(kernel)),
        body="\n    ".join(body),
        block=BLOCK,
    )
    if kernel.is_groupable:
        text += _GROUP_SOURCE.format(
            block=BLOCK,
            source_bits=8 * kernel.inputs[0].itemsize,
            target_bits=8 * kernel.outputs[0].dtype.itemsize,
        )
    return text


def load_module(text: str) -> types.ModuleType:
    """Imports generated source without writing it to a file."""
    name = f"fxcast_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    filename = f"<{name}>"
    # Triton reads a function's source back through `inspect`, which looks here first.
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(text, filename, "exec"), vars(module))
    return module


def as_codes(tensor: Tensor) -> Tensor:
    """The unsigned integers that a kernel sees in place of the elements."""
    return tensor.view(_CODE_DTYPES[tensor.itemsize])


def hardware_of(device: torch.device) -> frozenset[Format]:
    """The formats that `device` converts in hardware; raises if Triton cannot run there."""
    if importlib.util.find_spec("triton") is None:
        raise KernelUnavailableError("triton is not installed")
    if not torch.cuda.is_available():
        raise KernelUnavailableError("there is no CUDA device")
    if torch.version.hip:
        return hardware_formats(None)
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise KernelUnavailableError(f"Triton needs sm_80 or later, not sm_{major}{minor}")
    return hardware_formats(10 * major + minor)


class TritonKernel:
    """A kernel that runs on its operands' device, in that device's current stream."""

    def __init__(self, kernel: Kernel, hardware: Collection[Format]) -> None:
        self._module = load_module(source(kernel, hardware))

    def launch(self, *tensors: Tensor) -> None:
        """Runs over the inputs and then the outputs in `tensors`."""
        size = tensors[0].numel()
        if size == 0:
            return
        codes = map(as_codes, tensors)
        with torch.cuda.device_of(tensors[0]):
            self._module.kernel[(_blocks(size),)](*codes, size, **OPTIONS)

    def launch_group(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Runs a kernel of one input and one output over every pair."""
        first = inputs[0]
        with torch.cuda.device_of(first):
            # A CUDA graph would replay the table's upload from memory that is long since reused.
            if first.is_cuda and torch.cuda.is_current_stream_capturing():
                for input, output in zip(inputs, outputs, strict=True):
                    self.launch(input, output)
                return

            rows, blocks = [], 0
            for input, output in zip(inputs, outputs, strict=True):
                rows.append((blocks, input.numel(), input.data_ptr(), output.data_ptr()))
                blocks += _blocks(input.numel())
            if blocks == 0:
                return
            table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=first.is_cuda)
            jobs = table.to(first.device, non_blocking=True)
            self._module.group_kernel[(blocks,)](jobs, len(rows), **OPTIONS)


def _blocks(size: int) -> int:
    return -(-size // BLOCK)
