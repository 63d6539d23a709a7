"""The simulated GPU's eager ops: the CPU's kernels, or a stand-in, on the same memory."""

import contextlib
import functools
import warnings

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.gpu.device import on_device, on_host

aten = torch.ops.aten

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These have one kernel for all devices, which goes on to launch a GPU's.
_LAUNCHING = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
_UNINITIALIZED = (aten.empty.memory_format, aten.empty_strided.default)
# Only CUDA's kernels give fp32 for fp16 here.
_MIXING_DTYPES = (
    aten._softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
)
_MAY_MIX_DEVICES = (aten.copy_, aten._foreach_copy_, aten.index, aten._index_put_impl_)


def op_named(name):
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@functools.cache
def _cuda_ops():
    """The ops that would launch a kernel."""
    names = [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_LAUNCHING]
    ops = [op_named(name) for name in names if name.startswith(("aten::", "c10d::"))]
    return [op for op in ops if not op.is_view]


def _run_on_host(op, compute, /, *args, **kwargs):
    hosts = {}

    def to_host(argument):
        if isinstance(argument, torch.device):
            return torch.device("cpu")
        if not isinstance(argument, torch.Tensor):
            return argument
        if not argument.is_cuda:
            if argument.dim() and op.overloadpacket not in _MAY_MIX_DEVICES:
                raise RuntimeError(f"{op} expected all tensors to be on the same device")
            return argument
        return hosts.setdefault(id(argument), (on_host(argument), argument))[0]

    args, kwargs = tree_map(to_host, (args, kwargs))
    results = compute(*args, **kwargs)
    given = {id(one): one for one in tree_leaves((args, kwargs))}
    given |= {id(host): tensor for host, tensor in hosts.values()}
    for host, tensor in hosts.values():
        if host.shape != tensor.shape:  # an empty `out`
            tensor.set_(on_device(host))

    def to_device(result):
        if not isinstance(result, torch.Tensor) or id(result) in given:
            return given.get(id(result), result)
        return on_device(result, keeps_values=op not in _UNINITIALIZED)

    return tree_map(to_device, results)


def unfilled(op, *args, **kwargs):
    """Results in the layouts that CUDA's kernel gives them, which the op's meta function knows."""

    def like(device):
        return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    if "out" in kwargs:
        return kwargs["out"]
    shapes, named = tree_map_only(torch.Tensor, like("meta"), (args, kwargs))
    return tree_map_only(torch.Tensor, like("cpu"), op(*shapes, **named))


def _ended(collective, *args, **kwargs):
    """gloo moves the bytes. It gets copies, since its work may write to them again at any wait."""
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    copies = {id(one): one.clone() for one in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda one: copies[id(one)], (args, kwargs))
    results = collective(*args, **kwargs)
    torch.distributed.Work.unbox(tree_leaves(results)[-1]).wait()
    originals = {id(copies[id(one)]): one.copy_(copies[id(one)]) for one in tensors}
    return tree_map_only(torch.Tensor, lambda one: originals[id(one)], results)


def _histogram(x, *args, **kwargs):
    """Only CUDA's kernel takes integers."""
    return torch.histc(x if x.is_floating_point() else x.double(), *args, **kwargs).to(x.dtype)


def _kernel_for(op, stand_ins):
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    if op.overloadpacket in (aten.resize_, aten.set_):
        return functools.partial(op.redispatch, _CPU)  # they allocate as the storage says
    if op.overloadpacket is aten.record_stream:
        return lambda *_: None
    if op.namespace == "c10d":
        compute = functools.partial(_ended, op)
    elif op is aten.histc.default:
        compute = _histogram
    elif op is aten.remainder.Tensor:
        compute = torch.remainder  # the op itself takes no number from Python
    elif op in stand_ins:
        compute = stand_ins[op]
    elif op not in _MIXING_DTYPES and has_kernel(op.name(), "CPU"):
        compute = op
    else:
        compute = decomposition_table.get(op, op)
    return functools.partial(_run_on_host, op, compute)


@contextlib.contextmanager
def overriding(kernels):
    """Meanwhile, these are the ops' CUDA kernels. Each first gets the call's dispatch keys."""
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        others = stack.enter_context(torch.library._scoped_library("c10d", "IMPL"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for op, kernel in kernels.items():
                owner = library if op.namespace == "aten" else others
                owner.m.impl(op.name(), "CUDA", kernel, True)
        yield


def running_on_the_host(stand_ins):
    """`stand_ins` maps ops to functions of CPU tensors."""

    def keyless(kernel):
        return lambda keys, *args, **kwargs: kernel(*args, **kwargs)

    return overriding({op: keyless(_kernel_for(op, stand_ins)) for op in _cuda_ops()})
