"""The kernel IR: what each element of each output is, as an expression over the inputs.

Every value is an fp32 number. A kernel's text names its inputs' formats and then its outputs; a
format applied to a value rounds it, and the outermost one is the output's dtype:

    fp32 -> bf16(in0)                          x.bfloat16()
    fp32 -> fp32(bf16(in0))                    x.bfloat16().float()
    bf16, fp32 -> e4m3(mul(in0, in1[0]))       (x.float() * scale).to(torch.float8_e4m3fn)
    e4m3, fp32 -> fp32(mul(in0, in1[i // 128]))    one scale for each block of 128
"""

import ast
import ctypes
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import sympy
import torch

from fxcast.codegen.formats import Format, format_named, format_of

ELEMENT = sympy.Symbol("i", integer=True, nonnegative=True)
"""The number of the element being computed."""

MAX_LANES = 32
"""The most elements that any target computes as one vector."""

OPERATORS = ("add", "sub", "mul", "div", "min", "max")
FUNCTIONS = ("neg", "exp")


@dataclass(frozen=True)
class Load:
    """An element of an input: its own (`i`), a block's (`i // size`), or a fixed one."""

    input: int
    index: sympy.Expr = ELEMENT

    def __post_init__(self) -> None:
        object.__setattr__(self, "index", sympy.sympify(self.index, strict=True))
        if not (self.is_elementwise or _is_shared_by_lanes(self.index)):
            raise ValueError(
                f"cannot load element {self.index}: an index is i, a constant, "
                f"or i // size for a size that {MAX_LANES} divides"
            )

    @property
    def is_elementwise(self) -> bool:
        return bool(self.index == ELEMENT)

    def __str__(self) -> str:
        name = f"in{self.input}"
        return name if self.is_elementwise else f"{name}[{index_text(self.index)}]"


@dataclass(frozen=True)
class Constant:
    """A number, rounded to fp32."""

    value: float = field(compare=False)
    # Compared in place of the value, so that -0.0 differs from 0.0 and NaN equals itself.
    bits: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        rounded = ctypes.c_float(self.value if self.value == self.value else float("nan"))
        object.__setattr__(self, "value", rounded.value)
        object.__setattr__(self, "bits", ctypes.c_uint32.from_buffer(rounded).value)

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Round:
    """What is left of a value after a cast to `dtype` and back."""

    value: "Value"
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{require_format(self.dtype).name}({self.value})"


@dataclass(frozen=True)
class Binary:
    """One of OPERATORS, rounded to fp32 on its own. `min` and `max` propagate NaN."""

    operator: str
    left: "Value"
    right: "Value"

    def __post_init__(self) -> None:
        if self.operator not in OPERATORS:
            raise ValueError(
                f"unknown operator {self.operator!r}; the operators are {', '.join(OPERATORS)}"
            )

    def __str__(self) -> str:
        return f"{self.operator}({self.left}, {self.right})"


@dataclass(frozen=True)
class Unary:
    """One of FUNCTIONS. Only `exp` is not exact: it may be off in its last places."""

    function: str
    value: "Value"

    def __str__(self) -> str:
        return f"{self.function}({self.value})"


Value = Load | Constant | Round | Binary | Unary


@dataclass(frozen=True)
class Output:
    """A value, cast to `dtype` and stored at element `i`."""

    value: Value
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{require_format(self.dtype).name}({self.value})"


@dataclass(frozen=True)
class Kernel:
    """One pass over memory. The first input gives the outputs their shape."""

    inputs: tuple[torch.dtype, ...]
    outputs: tuple[Output, ...]

    def __post_init__(self) -> None:
        if {load.input for load in self.loads} != set(range(len(self.inputs))):
            raise ValueError(f"a kernel must load each of its inputs and no other: {self}")
        if Load(0) not in self.loads:
            raise ValueError(f"a kernel must load its first input element by element: {self}")

    @functools.cached_property
    def values(self) -> tuple[Value, ...]:
        """Each distinct value once, after its operands."""
        return tuple(dict.fromkeys(v for output in self.outputs for v in _walk(output.value)))

    @functools.cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(value for value in self.values if isinstance(value, Load))

    @functools.cached_property
    def is_groupable(self) -> bool:
        """Whether the kernel maps one tensor to one tensor, and so can run over many at once."""
        return self.loads == (Load(0),) and len(self.outputs) == 1

    @functools.cached_property
    def formats(self) -> tuple[Format, ...]:
        """Each format that the kernel converts to or from."""
        rounded = [value.dtype for value in self.values if isinstance(value, Round)]
        stored = [output.dtype for output in self.outputs]
        return tuple(map(require_format, dict.fromkeys([*self.inputs, *rounded, *stored])))

    @functools.cached_property
    def _text(self) -> str:
        inputs = ", ".join(require_format(dtype).name for dtype in self.inputs)
        return f"{inputs} -> {', '.join(map(str, self.outputs))}"

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        # Every launch looks its kernel up; hashing the tree would cost more than the call.
        return hash(self._text)


@functools.cache
def cast_kernel(source: torch.dtype, *steps: torch.dtype) -> Kernel:
    """The kernel for `x.to(steps[0]).to(steps[1])...`, where `x` has dtype `source`."""
    if not steps:
        raise ValueError("a cast needs at least one dtype to cast to")
    for dtype in (source, *steps):
        require_format(dtype)
    value: Value = Load(0)
    for dtype in steps[:-1]:
        value = Round(value, dtype)
    return Kernel((source,), (Output(value, steps[-1]),))


@functools.cache
def parse(text: str) -> Kernel:
    """The kernel whose `str` is `text`."""
    inputs, _, outputs = text.partition("->")
    try:
        return Kernel(
            tuple(format_named(name.strip()).dtype for name in inputs.split(",")),
            _parse_outputs(ast.parse(outputs.strip(), mode="eval").body),
        )
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{text!r} is not a kernel: {error}") from None


def require_format(dtype: torch.dtype) -> Format:
    """The record of a dtype that appears in a kernel."""
    format = format_of(dtype)
    if format is None:
        raise ValueError(f"a kernel cannot hold {dtype}, which is not a known number format")
    return format


def index_text(index: sympy.Expr, divide: str = "//") -> str:
    """An index as source code, in a language that spells integer division `divide`."""
    if isinstance(index, sympy.floor):
        dividend, divisor = index.args[0].as_numer_denom()
        return f"{dividend} {divide} {divisor}"
    return str(index)


def _is_shared_by_lanes(index: sympy.Expr) -> bool:
    """Whether all lanes of an aligned vector read the same element."""
    if isinstance(index, sympy.floor):
        vectors_per_block = ELEMENT / index.args[0] / MAX_LANES
        return bool(vectors_per_block.is_Integer and vectors_per_block > 0)
    return bool(index.is_Integer and index >= 0)


def _walk(value: Value) -> Iterator[Value]:
    if isinstance(value, Round | Unary):
        yield from _walk(value.value)
    elif isinstance(value, Binary):
        yield from _walk(value.left)
        yield from _walk(value.right)
    yield value


def _parse_outputs(node: ast.expr) -> tuple[Output, ...]:
    outputs = []
    for element in node.elts if isinstance(node, ast.Tuple) else [node]:
        value = _parse_value(element)
        if not isinstance(value, Round):
            raise ValueError(f"the output {value} names no format")
        outputs.append(Output(value.value, value.dtype))
    return tuple(outputs)


def _parse_value(node: ast.expr) -> Value:
    match node:
        case ast.Call(ast.Name(name), [value], []) if name in FUNCTIONS:
            return Unary(name, _parse_value(value))
        case ast.Call(ast.Name(name), [value], []):
            return Round(_parse_value(value), format_named(name).dtype)
        case ast.Call(ast.Name(name), [left, right], []):
            return Binary(name, _parse_value(left), _parse_value(right))
        case ast.Name(name) if re.fullmatch(r"in\d+", name):
            return Load(int(name[2:]))
        case ast.Subscript(ast.Name(name), index) if re.fullmatch(r"in\d+", name):
            return Load(int(name[2:]), _parse_index(index))
    return Constant(float(ast.unparse(node)))


def _parse_index(node: ast.expr) -> sympy.Expr:
    match node:
        case ast.Constant(int(position)):
            return sympy.Integer(position)
        case ast.BinOp(ast.Name("i"), ast.FloorDiv(), ast.Constant(int(size))) if size > 0:
            return ELEMENT // size
    raise ValueError(f"{ast.unparse(node)} is not an index")
