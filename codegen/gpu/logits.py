"""The kernel of codegen/logits.py on a GPU. A program walks along one row."""

from torch import Tensor

from fxcast.codegen.gpu.launching import EagerLauncher

SOURCE = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def logits_of(products, SCALE: tl.constexpr, CAP: tl.constexpr):
    z = products.to(tl.float32) * SCALE
    if CAP > 0:
        z = libdevice.tanh(z) * CAP
    return z


@triton.jit(do_not_specialize=["rows"])
def kernel(values, targets, class_weights, state, rows, columns, stride, first,
           SCALE: tl.constexpr, CAP: tl.constexpr, GATHERS: tl.constexpr, RUN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    values += row * stride
    state += row
    target = tl.load(targets + row)
    largest, total = tl.load(state), tl.load(state + rows)
    picked, weighted = tl.load(state + 2 * rows), tl.load(state + 3 * rows)
    for start in range(0, columns, RUN):
        c = start + tl.arange(0, RUN)
        z = logits_of(tl.load(values + c, c < columns, 0.0), SCALE, CAP)
        is_target = (first + c == target) & (c < columns)
        if class_weights is not None:
            weights = tl.load(class_weights + first + c, c < columns, 0.0)
        if GATHERS:
            picked += tl.sum(tl.where(is_target, z, 0.0))
            if class_weights is not None:
                weighted += tl.sum(z * weights)
            z = tl.where(c < columns, z, -float("inf"))
            now = tl.maximum(largest, tl.max(z))
            offset = tl.where(now == -float("inf"), 0.0, now)
            total = total * tl.exp(largest - offset) + tl.sum(tl.exp(z - offset))
            largest = now
        else:
            g = tl.where(is_target, picked, 0.0)
            g -= tl.exp(z - largest - total) * tl.load(state + 4 * rows)
            if class_weights is not None:
                g += weights * weighted
            if CAP > 0:
                g *= CAP - z * z * (1 / CAP)
            g = tl.where(target < 0, 0.0, g * SCALE)
            tl.store(values + c, g.to(values.dtype.element_ty), c < columns)
    if GATHERS:
        tl.store(state, largest)
        tl.store(state + rows, total)
        tl.store(state + 2 * rows, picked)
        tl.store(state + 3 * rows, weighted)
"""


def launch(
    gathers: bool, first: int, scale: float, cap: float, values: Tensor, *rest: Tensor | None
) -> None:
    rows, columns = values.shape
    arguments = {
        **dict(zip(("values", "targets", "class_weights", "state"), (values, *rest), strict=True)),
        **{"rows": rows, "columns": columns, "stride": values.stride(0), "first": first},
        **{"SCALE": scale, "CAP": cap, "GATHERS": gathers, "RUN": 2048},
    }
    EagerLauncher(values.device).launch(SOURCE, [rows], arguments)
