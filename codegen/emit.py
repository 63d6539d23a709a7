"""The one walk over the IR, which turns a kernel into the statements of a loop's body."""

from collections.abc import Mapping
from dataclasses import dataclass

from fxcast.codegen.formats import BF16, E4M3, E5M2, FP16, FP32
from fxcast.codegen.ir import (
    Binary,
    Constant,
    Kernel,
    Load,
    Round,
    Unary,
    Value,
    index_text,
    require_format,
)

CONVERTIBLE = (FP32, BF16, FP16, E4M3, E5M2)
"""The formats that every target has conversions for."""


class KernelUnavailableError(RuntimeError):
    """A kernel cannot be built or run here; the message says why."""


@dataclass(frozen=True)
class Syntax:
    """How a target spells each part of the IR, as templates for `str.format`."""

    assign: str
    load: str
    load_shared: str
    store: str
    constant: str
    round: str
    operators: Mapping[str, str]
    integer_division: str


def statements(kernel: Kernel, syntax: Syntax) -> list[str]:
    """Code that computes element `i` of `out0`, `out1`... from `in0`, `in1`..."""
    for format in kernel.formats:
        if format not in CONVERTIBLE:
            raise KernelUnavailableError(f"there are no conversions for {format.name}")

    names = {value: f"v{number}" for number, value in enumerate(kernel.values)}

    def origin(value: Value) -> str:
        """The narrowest format that `value` is known to fit."""
        match value:
            case Load(input):
                return require_format(kernel.inputs[input]).name
            case Round(_, dtype):
                return require_format(dtype).name
        return FP32.name

    def spell(value: Value) -> str:
        match value:
            case Load(input, index):
                template = syntax.load if value.is_elementwise else syntax.load_shared
                return template.format(
                    format=origin(value),
                    pointer=f"in{input}",
                    index=index_text(index, syntax.integer_division),
                )
            case Constant():
                return syntax.constant.format(bits=value.bits, value=value)
            case Round(operand):
                return syntax.round.format(
                    format=origin(value), origin=origin(operand), value=names[operand]
                )
            case Unary(function, operand):
                return syntax.operators[function].format(names[operand])
            case Binary(operator, left, right):
                return syntax.operators[operator].format(names[left], names[right])

    lines = [syntax.assign.format(name=name, value=spell(value)) for value, name in names.items()]
    for number, output in enumerate(kernel.outputs):
        lines.append(
            syntax.store.format(
                format=require_format(output.dtype).name,
                origin=origin(output.value),
                pointer=f"out{number}",
                value=names[output.value],
            )
        )
    return lines


def operands(kernel: Kernel) -> dict[str, str]:
    """The name of each pointer that `statements` uses, inputs first, and of its format."""
    named = {f"in{number}": dtype for number, dtype in enumerate(kernel.inputs)}
    named |= {f"out{number}": output.dtype for number, output in enumerate(kernel.outputs)}
    return {name: require_format(dtype).name for name, dtype in named.items()}
