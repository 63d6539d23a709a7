"""With Inductor's option "cpp_wrapper", a product or an attention is one call of a C function:

buf1 = kept_product(buf0, codes, scales)    ->      {const int64_t job[] = {...}; kernel(job);}
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fxcast.codegen.cpp_target import max_threads
from fxcast.codegen.cpu import attention, kept
from fxcast.codegen.cpu.templates import Template, instance, name_of
from fxcast.codegen.products.hardware import this_cpu
from fxcast.codegen.products.table import TABLE
from fxcast.passes.direct import compat
from fxcast.passes.runtime.attention_ops import ATTENTION
from fxcast.passes.runtime.kept_ops import KEPT_PRODUCT, kept_kernel, kept_scheme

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


def _lower_product(*args: Any) -> Any:
    *operands, columns, hadamard, quantizes_from = args

    def write(buffers: list[compat.Buffer | None], spell: Callable[[Any], str]) -> str:
        rows, weight, scales, *_ = buffers
        assert rows and weight
        count, depth = math.prod(rows.shape[:-1]), compat.fixed(rows.shape[-1])
        job = [max_threads(), count, depth, columns, *(one and one.address or 0 for one in buffers)]
        scheme, branches = kept_scheme(weight.dtype, hadamard), {}
        # The number of rows may be dynamic, so the table is asked for each at which it may differ.
        for least in sorted({1, quantizes_from or 1, *(one.fewest_rows or 1 for one in TABLE)}):
            kernel = kept_kernel(this_cpu(), rows.dtype, scheme, least, depth, quantizes_from)
            template = kept.template(kernel.name, rows.dtype, scheme, scales and scales.dtype)
            branches.setdefault(template, least)
        return " else ".join(
            f"if ({spell(count)} >= {least}) {_launch(template, job, spell)}"
            for template, least in reversed(branches.items())
        )

    return compat.add_call([compat.contiguous(one) for one in operands], _PREAMBLE, write)


def _lower_attention(*args: Any) -> Any:
    *operands, is_causal, scale = args

    def write(buffers: list[compat.Buffer | None], spell: Callable[[Any], str]) -> str:
        query, _, _, mask, _ = buffers
        assert query
        heads = [one and attention.Heads(*one[:3]) for one in (*buffers, None)]
        job = attention.job(heads, is_causal, scale)
        return _launch(attention.template(query.dtype, mask and mask.dtype), job, spell)

    return compat.add_call([compat.with_contiguous_rows(one) for one in operands], _PREAMBLE, write)


compat.lower_in_cpp_wrapper(KEPT_PRODUCT, _lower_product)
compat.lower_in_cpp_wrapper(ATTENTION, _lower_attention)
