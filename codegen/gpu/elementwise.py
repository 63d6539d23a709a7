"""Kernels for GPUs, in Triton. Nothing imports Triton until one is built."""

import dataclasses
import functools
import hashlib
import importlib.util
import linecache
import math
import operator
import sys
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.compat import ptxas_release, relauncher
from fxcast.codegen.emit import KernelUnavailableError, Syntax, operands, statements
from fxcast.codegen.formats import Format
from fxcast.codegen.gpu.conversions import conversions, hardware_formats
from fxcast.codegen.ir import Kernel, Load
from fxcast.codegen.layout import Dimension, transposes
from fxcast.codegen.proofs import NO_PROOFS, Proofs

# Sixteen elements a thread, which is 128 bits even of fp8.
BLOCK = 2048
# Fusing a * b + c into one instruction would skip a rounding that eager makes.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
# With fewer full blocks than this, some of a large GPU's multiprocessors would have none.
_FEWEST_BLOCKS = 256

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
        "sub": "{} - {}",
        "neg": "{} * -1.0",
        "exp": "tl.exp({})",
        "mul": "{} * {}",
        "div": "tl.div_rn({}, {})",
        # Beside `min.NaN` or `max.NaN`, Triton can corrupt an fp8 store (triton#11111).
        "min": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
        "max": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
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
def kernel({pointers}, size, BLOCK: tl.constexpr):
    # Triton passes a size below 2^31 in 32 bits. No index of its last block is larger either.
    start = tl.program_id(0).to({index_type}) * BLOCK
    i = start + tl.arange(0, BLOCK)
    MULTIPLE: tl.constexpr = {multiple}  # proved of every size
    if MULTIPLE % BLOCK == 0:
        compute({pointers}, i, None)
    # Only the last block has a mask, which makes accesses scalar unless it ends with a vector.
    elif size - start >= BLOCK:
        compute({pointers}, i, None)
    else:
        compute({pointers}, i, i < size // MULTIPLE * MULTIPLE)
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

_TILED_SYNTAX = dataclasses.replace(
    SYNTAX, load="decode_{format}(tl.load({pointer} + {pointer}_i, mask))"
)

# Triton specializes on which sizes and strides are 1 or multiples of 16, and widens by that.
_TILED_SOURCE = """

@triton.jit
def tiled_kernel({parameters},
                 ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr):
    tile = tl.program_id(0)
    if WIDE:
        tile = tile.to(tl.int64)
    across = (size0 - 1) // COLUMNS + 1
    down = (size1 - 1) // ROWS + 1
    at0 = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at1 = tile // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    tile = tile // across // down
    mask = (at0 < size0) & (at1 < size1)
    {body}
"""

_CODE_DTYPES = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def source(kernel: Kernel, hardware: Collection[Format], proofs: Proofs = NO_PROOFS) -> str:
    """A module that defines `kernel`, and `group_kernel` if it can run over a group."""
    body = statements(kernel, SYNTAX)
    text = _SOURCE.format(
        kernel=kernel,
        conversions=conversions(kernel.formats, hardware),
        pointers=", ".join(operands(kernel)),
        body="\n    ".join(body),
        index_type="tl.int32" if proofs.fits_32_bits else "size.dtype",
        multiple=proofs.multiple,
    )
    if kernel.is_groupable:
        text += _GROUP_SOURCE.format(
            block=BLOCK,
            source_bits=8 * kernel.inputs[0].itemsize,
            target_bits=8 * kernel.outputs[0].dtype.itemsize,
        )
    return text


def tiled_source(kernel: Kernel, hardware: Collection[Format], rank: int) -> str:
    """A module that defines `tiled_kernel`, for operands of `rank` dimensions."""
    names = list(operands(kernel))

    def index(name: str) -> str:
        return " + ".join(f"at{d} * {name}_stride{d}" for d in range(rank))

    body: list[str] = []
    for d in range(2, rank):
        body += f"at{d} = tile % size{d}", f"tile //= size{d}"
    body += [
        f"in{load.input}_i = {index(f'in{load.input}')}"
        for load in kernel.loads
        if load == Load(load.input)
    ]
    body += f"i = {index(names[-1])}", *statements(kernel, _TILED_SYNTAX)
    extents = [
        f"{field}{d}"
        for d in range(rank)
        for field in ("size", *(f"{name}_stride" for name in names))
    ]
    return source(kernel, hardware) + _TILED_SOURCE.format(
        parameters=", ".join(names + extents), body="\n    ".join(body)
    )


def dense_launch(size: int) -> tuple[int, dict[str, Any]]:
    """The number of programs for `size` elements, and their block size and options."""
    block = _block_for(size)
    warps = OPTIONS["num_warps"] * block // BLOCK
    return -(-size // block), OPTIONS | {"BLOCK": block, "num_warps": warps}


def tiled_launch(dimensions: Sequence[Dimension]) -> tuple[int, dict[str, Any]]:
    """The number of tiles, and their shape and options."""
    columns, rows, *outer = dimensions
    least_rows = min(_power_of_two(rows.size), 32) if transposes(columns, rows) else 1
    width = min(_power_of_two(columns.size), BLOCK // least_rows)
    height = BLOCK // width
    tiles = -(-columns.size // width) * -(-rows.size // height) * math.prod(d.size for d in outer)
    reach = sum(d.size * max(d.strides) for d in dimensions) + BLOCK
    return tiles, OPTIONS | {"ROWS": height, "COLUMNS": width, "WIDE": reach >= 2**31}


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
    capability = 10 * major + minor
    formats = hardware_formats(capability)
    # Before CUDA 13, ptxas has been seen to corrupt the odd one of a pair of fp8 conversions.
    if ptxas_release(capability) < 13:
        return frozenset(format for format in formats if format.bits > 8)
    return formats


class TritonKernel:
    """A kernel that runs on its operands' device, in that device's current stream."""

    def __init__(
        self, kernel: Kernel, hardware: Collection[Format], proofs: Proofs = NO_PROOFS
    ) -> None:
        self._module = load_module(source(kernel, hardware, proofs))
        self._relaunches: dict[Hashable, Callable[..., bool]] = {}
        self._tiled_module = functools.cache(
            lambda rank: load_module(tiled_source(kernel, hardware, rank))
        )

    def launch(self, *tensors: Tensor) -> None:
        """Runs over the inputs and then the outputs in `tensors`."""
        size = tensors[0].numel()
        if size == 0:
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        block, is_aligned = _block_for(size), not functools.reduce(operator.or_, addresses) % 16
        kind = (block, size < 2**31, is_aligned)  # all that Triton specializes on
        relaunch = self._relaunches.get(kind)
        if relaunch and relaunch(-(-size // block), *addresses, size, block):
            return
        programs, options = dense_launch(size)
        with torch.cuda.device_of(tensors[0]):
            compiled = self._module.kernel[(programs,)](*map(as_codes, tensors), size, **options)
        if is_aligned:
            self._remember(kind, compiled, tensors[0].device)

    def launch_tiled(self, dimensions: Sequence[Dimension], *tensors: Tensor) -> None:
        """As `launch`, for inputs of any strides."""
        kernel = self._tiled_module(len(dimensions)).tiled_kernel
        extents = [field for size, strides in dimensions for field in (size, *strides)]
        programs, options = tiled_launch(dimensions)
        with torch.cuda.device_of(tensors[0]):
            kernel[(programs,)](*map(as_codes, tensors), *extents, **options)

    def launch_group(
        self, sizes: Sequence[int], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """Runs a kernel of one input and one output over every pair."""
        first = inputs[0]
        with torch.cuda.device_of(first):
            # A CUDA graph would replay the table's upload from memory that is long since reused.
            if first.is_cuda and torch.cuda.is_current_stream_capturing():
                for input, output in zip(inputs, outputs, strict=True):
                    self.launch(input, output)
                return

            rows, blocks = [], 0
            for size, input, output in zip(sizes, inputs, outputs, strict=True):
                rows.append((blocks, size, input.data_ptr(), output.data_ptr()))
                blocks += -(-size // BLOCK)
            if blocks == 0:
                return
            table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=first.is_cuda)
            jobs = table.to(first.device, non_blocking=True)
            relaunch = self._relaunches.get("group")
            if not (relaunch and relaunch(blocks, jobs.data_ptr(), len(rows))):
                compiled = self._module.group_kernel[(blocks,)](jobs, len(rows), **OPTIONS)
                self._remember("group", compiled, first.device)

    def _remember(self, kind: Hashable, compiled: object, device: torch.device) -> None:
        # On ROCm, Triton also specializes on the size of each storage.
        if device.type == "cuda" and not torch.version.hip:
            self._relaunches[kind] = relauncher(compiled, device)


def _block_for(size: int) -> int:
    return BLOCK if size >= _FEWEST_BLOCKS * BLOCK else BLOCK // 4


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
