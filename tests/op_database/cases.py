"""Samples from the installed torch's OpInfo and ModuleInfo tables."""

import contextlib
import copy
import functools
import itertools
import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal import common_methods_invocations, common_modules
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.eager import BF16, FP16, FP32, amp
from tests.op_database.unlisted import UNLISTED

_SAMPLES_TRIED = 12
_TRIES_FOR_A_FIRST_RULE = 3


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    args: tuple
    kwargs: dict
    differentiable: bool = True
    dtype: torch.dtype = BF16
    """The region's."""
    rules: dict = field(default_factory=dict)
    """Those that act in eager, each with its result's dtype."""
    autocast: bool = True

    def converted(self, convert):
        """With `convert` applied to every tensor, a module's too."""
        function = self.function
        if isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function)
            for module in function.modules():
                for table in (module._parameters, module._buffers):
                    table.update(tree_map_only(torch.Tensor, convert, dict(table)))
        args, kwargs = tree_map_only(torch.Tensor, convert, (self.args, self.kwargs))
        return replace(self, function=function, args=args, kwargs=kwargs)

    def __call__(self):
        return self.function(*self.args, **self.kwargs)


@functools.cache
def rules(device):
    """The ops that the dispatcher has an autocast kernel for."""
    has_kernel, key = torch._C._dispatch_has_kernel_for_dispatch_key, f"Autocast{device.upper()}"
    names = torch._C._dispatch_get_all_op_names()
    return frozenset(one for one in names if one.startswith("aten::") and has_kernel(one, key))


@contextlib.contextmanager
def placed(case, device):
    """`case` on `device`, inside its region. For CUDA its tensors are fake."""
    with contextlib.ExitStack() as stack:
        # Dynamo cannot trace the seeding that wraps an op that might draw numbers.
        stack.enter_context(
            mock.patch.object(common_methods_invocations, "wrapper_set_seed", _call)
        )
        if device == "cuda":
            stack.enter_context(mock.patch("torch.cuda.is_bf16_supported", return_value=True))
            missing = "torch.cuda.amp.common.amp_definitely_not_available"
            stack.enter_context(mock.patch(missing, return_value=False))
            mode = FakeTensorMode(allow_non_fake_inputs=True)

            def fake(x):
                with mode:
                    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")

            case = case.converted(fake)
            stack.enter_context(mode)
        yield case


def cases(device, seed=0, samples=1, most=None):
    """Up to `samples` of each table entry, and one more for each rule that those do not meet."""
    with _watching_rules(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(itertools.islice(_cases(device, seed, samples), most))


def cases_in_16_bits(seed=0):
    """One sample of every op, in each 16-bit dtype that the CPU takes, with autocast off."""
    for op, dtype in itertools.product(common_methods_invocations.op_db, (BF16, FP16)):
        shuffle = random.Random(f"{seed} {op.full_name} {dtype}")
        torch.manual_seed(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = list(itertools.islice(_op_samples(op, dtype), _SAMPLES_TRIED))
        # Factories take no tensor, and any sample will do for them.
        found = [one for one in found if _has_values(one) and _is_large(one)] or found
        if found:
            yield replace(shuffle.choice(found), dtype=dtype, autocast=False)


def _is_large(case):
    return any(torch.is_tensor(one) and one.numel() > 4 for one in tree_leaves(case.args))


def _cases(device, seed, samples):
    shuffle = random.Random(seed)
    entries = [
        *(functools.partial(_op_samples, op) for op in common_methods_invocations.op_db),
        *(functools.partial(_module_samples, module) for module in common_modules.module_db),
    ]
    shuffle.shuffle(entries)
    met = set()
    for entry in [*entries, *(functools.partial(_own_sample, name) for name in UNLISTED)]:
        torch.manual_seed(seed)
        found = [one for one in itertools.islice(entry(), _SAMPLES_TRIED) if _has_values(one)]
        shuffle.shuffle(found)
        taken = 0
        for tried, case in enumerate(found):
            if tried == _TRIES_FOR_A_FIRST_RULE and not taken:
                break
            case = _meeting_a_rule(replace(case, dtype=shuffle.choice([BF16, FP16])), device)
            if case and (taken < samples or case.rules.keys() - met):
                taken += 1
                met.update(case.rules)
                yield case


def _call(op, *args, **kwargs):
    return op(*args, **kwargs)


def _op_samples(op, dtype=FP32):
    if dtype in op.supported_dtypes("cpu"):
        for sample in op.sample_inputs("cpu", dtype):
            args = (sample.input, *sample.args)
            yield Case(op.full_name, op.op, args, sample.kwargs, op.supports_autograd)


def _module_samples(info):
    for sample in info.module_inputs_func(info, "cpu", FP32, requires_grad=False, training=False):
        if sample.forward_input and not info.is_lazy:
            made, call = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).eval()
            yield Case(info.name, module, call.args, call.kwargs)


def _own_sample(name):
    function, *args = UNLISTED[name]()
    yield Case(name, function, tuple(args), {})


def _has_values(case):
    tensors = [one for one in tree_leaves((case.args, case.kwargs)) if torch.is_tensor(one)]
    return tensors and all(one.numel() and one.layout == torch.strided for one in tensors)


def _meeting_a_rule(case, device):
    """`case` with the inputs that a rule casts: fp32 for one that lowers, and else 16 bits."""
    met = _rules_met(case, device)
    if not met:
        return None
    if case.dtype not in met.values():
        # Mixed inputs first, which is what a rule that promotes is for.
        for count in (1, math.inf):
            if narrowly := _rules_met(narrow := _narrowed(case, count), device):
                return replace(narrow, rules=narrowly)
    return replace(case, rules=met)


def _narrowed(case, count):
    seen = itertools.count()
    return case.converted(
        lambda x: x.detach().to(case.dtype) if x.dtype == FP32 and next(seen) < count else x
    )


def _rules_met(case, device):
    """The rules that act in eager, with their results' dtypes. None do if eager refuses `case`."""
    _met.clear()
    with placed(case, device) as there, amp(case.dtype, device=device):
        try:
            there()
        except Exception:
            return {}
    return dict(_met)


_met = {}


@contextlib.contextmanager
def _watching_rules(device):
    def watched(name, kernel, keys, *args, **kwargs):
        result = kernel.call_boxed(keys, *args, **kwargs)
        _met[name] = tree_leaves(result)[0].dtype
        return result

    key = f"Autocast{device.upper()}"
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in rules(device):
            kernel = functools.partial(watched, name, torch.library.get_kernel(name, key))
            library.impl(name, kernel, key, with_keyset=True)
        yield
