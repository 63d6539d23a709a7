"""Has Inductor's own code call our products and attention, and not through a Python op.

On a GPU it launches the Triton kernel. On the CPU its C++ wrapper calls the C function:

    y = kept_product(x, codes, scales)      ->      { const int64_t job[] = {...}; kernel(job); }
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fxcast.codegen.cpp_target import max_threads
from fxcast.codegen.cpu import attention, kept
from fxcast.codegen.cpu.templates import Template, instance, name_of
from fxcast.codegen.gpu import kept as gpu_kept
from fxcast.codegen.gpu.ops import LAUNCHING, device_of
from fxcast.codegen.products.hardware import this_cpu
from fxcast.codegen.products.table import TABLE
from fxcast.passes.direct import compat
from fxcast.passes.runtime.attention_ops import ATTENTION
from fxcast.passes.runtime.kept_ops import KEPT_GROUPS, KEPT_PRODUCT, kept_kernel, kept_scheme

# The wrapper may be loaded by another process, so it finds each kernel by name, at its first call.
_PREAMBLE = """\
using FxcastKernel = void (*)(const int64_t* job);
static FxcastKernel fxcast_kernel(const char* name) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* const home = PyImport_ImportModule("fxcast.codegen.cpu.templates");
    PyObject* const found = home ? PyObject_CallMethod(home, "address_of", "s", name) : nullptr;
    void* const address = found ? PyLong_AsVoidPtr(found) : nullptr;
    Py_XDECREF(home);
    Py_XDECREF(found);
    PyGILState_Release(state);
    if (!address) throw std::runtime_error(name);
    return reinterpret_cast<FxcastKernel>(address);
}
template <class Tensor>
static int64_t fxcast_address(const Tensor& tensor) {
    return reinterpret_cast<int64_t>(tensor.data_ptr());
}
"""


def _launch(template: Template, job: Sequence[Any], spell: Callable[[Any], str]) -> str:
    instance(*template)  # so that a kernel is built now, and not in the middle of a request
    fields = ", ".join(one if isinstance(one, str) else spell(one) for one in job)
    find = f'static const FxcastKernel kernel = fxcast_kernel("{name_of(template)}");'
    return f"{{ {find} const int64_t job[] = {{{fields}}}; kernel(job); }}"


def _products(
    buffers: Sequence[compat.Buffer | None],
    job: list[Any],
    spell: Callable[[Any], str],
    hadamard: bool = False,
    quantizes_from: int | None = None,
) -> str:
    """The number of rows may be dynamic, so the table is asked for each at which it may differ."""
    rows, weight, scales, *_ = buffers
    assert rows and weight
    scheme, depth = kept_scheme(weight.dtype, hadamard), compat.fixed(rows.shape[-1])
    branches: dict[Template, int] = {}
    for least in sorted({1, quantizes_from or 1, *(one.fewest_rows or 1 for one in TABLE)}):
        kernel = kept_kernel(this_cpu(), rows.dtype, scheme, least, depth, quantizes_from)
        template = kept.template(kernel.name, rows.dtype, scheme, scales and scales.dtype)
        branches.setdefault(template, least)
    return " else ".join(
        f"if (count >= {least}) {_launch(template, [max_threads(), 'count', depth, *job], spell)}"
        for template, least in reversed(branches.items())
    )


def _lower_product(*args: Any) -> Any:
    *operands, columns, hadamard, quantizes_from = args

    def write(buffers: list[Any], spell: Callable[[Any], str]) -> str:
        job = [columns, *(one.address if one else 0 for one in buffers)]
        products = _products(buffers, job, spell, hadamard, quantizes_from)
        return f"{{ const int64_t count = {spell(math.prod(buffers[0].shape[:-1]))}; {products} }}"

    return compat.add_call([compat.contiguous(one) for one in operands], _PREAMBLE, write)


def _lower_groups(*args: Any) -> Any:
    *operands, columns = args

    def write(buffers: list[Any], spell: Callable[[Any], str]) -> str:
        rows, weight, scales, factors, ends, result = buffers
        groups = compat.fixed(ends.shape[0])

        def part(buffer: compat.Buffer, at: str, parts: Any) -> str:
            size = math.prod(buffer.shape) * buffer.dtype.itemsize // parts
            return f"{buffer.address} + {at} * ({spell(size)})"

        left, target = (part(one, "begin", rows.shape[0]) for one in (rows, result))
        right = [part(one, "group", groups) for one in (weight, scales)]
        job = [columns, left, *right, factors.address if factors else 0, 0, target]
        end = f"reinterpret_cast<const int32_t*>({ends.address})[group]"
        return (
            f"for (int64_t group = 0, begin = 0; group < {groups}; ++group) {{"
            f" const int64_t count = std::clamp<int64_t>({end}, begin, {spell(rows.shape[0])})"
            f" - begin; {_products(buffers, job, spell)} begin += count; }}"
        )

    return compat.add_call([compat.contiguous(one) for one in operands], _PREAMBLE, write)


def _lower_attention(*args: Any) -> Any:
    *operands, is_causal, scale = args

    def write(buffers: list[compat.Buffer | None], spell: Callable[[Any], str]) -> str:
        query, _, _, mask, _ = buffers
        assert query
        heads = [one and attention.Heads(*one[:3]) for one in (*buffers, None)]
        job = attention.job(heads, is_causal, scale)
        return _launch(attention.template("attend", query.dtype, mask and mask.dtype), job, spell)

    return compat.add_call([compat.with_contiguous_rows(one) for one in operands], _PREAMBLE, write)


def _launch_product(
    rows: Any,
    codes: Any,
    scales: Any,
    factors: Any,
    bias: Any,
    columns: int,
    *_: Any,
    ends: Any = None,
) -> Any:
    """The pass `keep` has applied any factors to the rows."""
    if factors is not None:
        return None
    on, groups = (
        compat.InductorsLauncher(rows.get_device()),
        1 if ends is None else compat.fixed(ends.shape[0]),
    )
    tensors = compat.boxed((rows, compat.as_integers(codes), scales, bias, ends))
    typical = compat.example_rows() // groups
    return gpu_kept.launch(on, *tensors, codes.dtype, columns, typical)


def _launch_groups(*args: Any) -> Any:
    *operands, ends, columns = args
    return _launch_product(*operands, None, columns, ends=ends)


def _launching(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: run(compat.InductorsLauncher(device_of(args[0])), *compat.boxed(args))


compat.lower_directly(KEPT_PRODUCT, _lower_product, _launch_product)
compat.lower_directly(KEPT_GROUPS, _lower_groups, _launch_groups)
compat.lower_directly(ATTENTION, _lower_attention, None)
for _op, _run in LAUNCHING.items():
    compat.lower_directly(_op, None, _launching(_run))
