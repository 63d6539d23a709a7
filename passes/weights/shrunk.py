"""A weight that is only its codes. It stands where the parameter stood, in eager and compiled."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxcast.codegen.custom_ops import define
from fxcast.passes import compat
from fxcast.passes.compat import aten
from fxcast.passes.runtime.kept_ops import KEPT_PRODUCT, by_stack
from fxcast.passes.runtime.narrow_products import multiply
from fxcast.passes.weights.coded import Coded, plus_means

_PRODUCT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_RESHAPES = (aten.expand.default, aten.view.default, compat.UNSAFE_VIEW)
_STACKED = ("aten::bmm", "aten::_grouped_mm", "transformers::grouped_mm_fallback")


@dataclass(frozen=True)
class View:
    """How a tensor shows a matrix that has a row for each output."""

    rows: int
    depth: int
    dtype: torch.dtype
    is_transposed: bool = False
    stack: tuple[int, ...] = ()
    """The number of experts, if the rows are theirs, one after another."""

    @property
    def outputs(self) -> int:
        return self.rows // math.prod(self.stack)

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = self.outputs, self.depth
        return *self.stack, *(matrix[::-1] if self.is_transposed else matrix)

    @property
    def strides(self) -> tuple[int, ...]:
        steps = (1, self.depth) if self.is_transposed else (self.depth, 1)
        return *[self.outputs * self.depth] * len(self.stack), *steps


class ShrunkWeight(Tensor):
    """Products and lookups read its codes. Any other op reads its values, which are made anew."""

    __torch_function__ = compat.NO_TORCH_FUNCTION

    shown: View

    def __new__(cls, coded: Coded, shown: View, repeats: tuple[Any, ...] = ()) -> "ShrunkWeight":
        """`coded` is laid out. `repeats` are leading sizes, as `expand` adds them."""
        shape, strides = (*repeats, *shown.shape), (*[0] * len(repeats), *shown.strides)
        self = compat.wrapper(cls, shape, strides, shown.dtype, coded.codes.device)
        vars(self).update(coded._asdict(), shown=shown)
        return self

    @property
    def coded(self) -> Coded:
        return Coded(*map(vars(self).__getitem__, Coded._fields))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """torch's own setter would take the new shape, and leave the codes."""
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            raise _refusal("an assignment to `.data`")
        self.detach().copy_(new)

    def share_memory_(self) -> "ShrunkWeight":
        for part in filter(torch.is_tensor, self.coded):
            part.share_memory_()
        return self

    def as_stored(self) -> Coded:
        """Its codes, row by row."""
        return self.coded.rows(torch.arange(self.shown.rows, device=self.device), self.shown.depth)

    def dequantize(self) -> Tensor:
        """Its values, as an ordinary tensor."""
        values = self._rows(torch.arange(self.shown.rows, device=self.device))
        values = values.view(*self.shown.stack, -1, self.shown.depth)
        return (values.mT if self.shown.is_transposed else values).expand(self.shape)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        codes = "int4" if self.coded.has_words else self.coded.codes.dtype
        return f"ShrunkWeight(size={tuple(self.shape)}, dtype={self.dtype}, codes={codes})"

    def _stable_hash_for_caching(self) -> str:
        """What AOTAutograd's cache knows it by."""
        tensors = (one for one in (self, *self.coded) if one is not None)
        layouts = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors]
        return f"{self.__tensor_flatten__()} {layouts}"

    def __tensor_flatten__(self) -> tuple[list[str], View]:
        return [name for name, part in self.coded._asdict().items() if part is not None], self.shown

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], shown: View, shape: torch.Size, _: object
    ) -> "ShrunkWeight":
        return cls(Coded(**parts), shown, shape[: -len(shown.shape)])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for handle in (_alike, _by_codes, _across, _by_stack, compat.decomposed):
            if (result := handle(op, args, kwargs)) is not NotImplemented:
                return result
        return _by_values(op, args, kwargs)

    def _rows(self, which: Tensor) -> Tensor:
        return _ROWS(*self.coded, which, self.shown.depth, self.dtype)  # type: ignore[no-any-return]


class ReadOnly(Tensor):
    """A part of a shrunk weight's values. A write to it would be lost, and so is refused."""

    __torch_function__ = compat.NO_TORCH_FUNCTION

    part: Tensor

    def __new__(cls, part: Tensor) -> "ReadOnly":
        self = compat.wrapper(cls, part.shape, part.stride(), part.dtype, part.device)
        self.part = part
        return self

    def dequantize(self) -> Tensor:
        return self.part

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"ReadOnly({self.part})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["part"], None

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], *_: object) -> "ReadOnly":
        return cls(parts["part"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = compat.decomposed(op, args, kwargs or {})
        return _by_values(op, args, kwargs or {}) if result is NotImplemented else result


def _alike(op: Any, args: Any, kwargs: Any) -> Any:
    """The ops that give a shrunk weight again."""
    if not (args and isinstance(weight := args[0], ShrunkWeight)):
        return NotImplemented
    coded, shown, rank = weight.coded, weight.shown, len(weight.shown.shape)
    repeats = weight.shape[:-rank]
    if op in _RESHAPES and tuple(args[1][-rank:]) == shown.shape and -1 not in args[1]:
        repeats = args[1][:-rank]
    elif not repeats and _transposes(op, args, rank):
        shown = replace(shown, is_transposed=not shown.is_transposed)
    elif op is aten.select.int and weight.dim() == rank == 3 and args[1] % 3 == 0:
        codes, scales = (one.unflatten(0, (*shown.stack, -1))[args[2]] for one in coded[:2])
        coded = coded._replace(codes=codes, scales=scales)
        shown = replace(shown, rows=shown.outputs, stack=())
    elif (
        op is aten.clone.default
        and not repeats
        and kwargs.get("memory_format") in (None, torch.preserve_format)
    ):
        coded = Coded(*(one if one is None else one.clone() for one in coded))  # type: ignore[arg-type]
    elif op is compat.TO_COPY and (dtype := kwargs.get("dtype") or shown.dtype).is_floating_point:
        shown, device = replace(shown, dtype=dtype), kwargs.get("device") or weight.device
        coded = coded if device == weight.device else _moved(weight, device)
    elif op is aten.copy_.default:
        return weight if _has_copied(weight, args[1]) else NotImplemented
    elif op not in (aten.detach.default, aten.alias.default):
        return NotImplemented
    with _like(weight, op):
        return ShrunkWeight(coded, shown, tuple(repeats))


def _like(source: Tensor, op: Any) -> Any:
    """A view of an ordinary tensor is one too, also under `inference_mode`."""
    return torch.inference_mode(
        source.is_inference() if op.is_view else torch.is_inference_mode_enabled()
    )


def _transposes(op: Any, args: Any, rank: int) -> bool:
    """Whether it swaps the last two dimensions."""
    if op is aten.transpose.int:
        return {dim % rank for dim in args[1:]} == {rank - 2, rank - 1}
    if op is aten.permute.default:
        return [dim % rank for dim in args[1][-2:]] == [rank - 1, rank - 2]
    return op is aten.t.default and rank == 2


def _moved(weight: ShrunkWeight, device: torch.device) -> Coded:
    return weight.as_stored().to(device).laid_out()


def _has_copied(weight: ShrunkWeight, source: Tensor) -> bool:
    """It takes codes of its own format, and its own values, which DDP broadcasts."""
    if isinstance(source, ShrunkWeight) and source.shape == weight.shape:
        coded = source.coded if source.device == weight.device else _moved(source, weight.device)
        ours, theirs = (
            [part is not None and (part.shape, part.dtype) for part in one]
            for one in (weight.coded, coded)
        )
        if ours == theirs and source.stride() == weight.stride():
            for part, new in zip(weight.coded, coded, strict=True):
                if part is not None and new is not None:
                    part.copy_(new)
            return True
    return torch.equal(weight.dequantize(), source.to(weight.device, weight.dtype))


def _by_codes(op: Any, args: Any, kwargs: Any) -> Any:
    if op is aten.embedding.default and isinstance(table := args[0], ShrunkWeight):
        if table.shown.is_transposed or table.dim() != 2:
            return NotImplemented
        # The panels are padded, so an index beyond the table would find zeros.
        each = torch.arange(table.shown.rows, device=table.device).index_select(
            0, args[1].flatten()
        )
        return table._rows(each).view(*args[1].shape, table.shown.depth)
    if op not in (aten.mm.default, aten.addmm.default, aten.bmm.default) or kwargs:
        return NotImplemented
    *bias, rows, weight = args
    if not _can_multiply(rows, weight) or weight.shown.stack:
        return NotImplemented
    (codes, scales, factors, means), count = weight.coded, weight.shown.rows
    own = bias.pop().float() if bias and bias[0].shape == (count,) else None
    result = KEPT_PRODUCT(
        rows, codes, scales, factors, own if own is None else own.contiguous(), count, False, None
    )
    result = result if means is None else plus_means(result, rows, means)
    return result + bias[0] if bias else result


def _across(op: Any, args: Any, kwargs: Any) -> Any:
    """A product that sums over the weight's outputs, as backward's does."""
    if op not in (aten.mm.default, aten.bmm.default) or kwargs:
        return NotImplemented
    rows, weight = args
    if not _can_multiply(rows, weight, is_transposed=False) or weight.shown.stack:
        return NotImplemented
    return _ACROSS(rows, *weight.coded, weight.shown.depth)


def _by_stack(op: Any, args: Any, kwargs: Any) -> Any:
    if op.name() not in _STACKED or any(one is not None for one in (*args[3:], *kwargs.values())):
        return NotImplemented
    rows, weight, ends = args[0], args[1], args[2] if args[2:] else None
    if not (_can_multiply(rows, weight) and weight.shape[:-2] == weight.shown.stack != ()):
        return NotImplemented
    groups, rank = (rows, 3) if ends is None else (ends, 2)
    if (len(groups), rows.dim()) != (len(weight), rank):
        return NotImplemented
    ends = ends if ends is None else ends.to(rows.device, torch.int32)
    return by_stack(rows, *weight.coded[:3], ends=ends, columns=weight.shown.outputs)


def _can_multiply(rows: Tensor, weight: object, is_transposed: bool = True) -> bool:
    if not isinstance(weight, ShrunkWeight) or weight.shown.is_transposed != is_transposed:
        return False
    fits = rows.shape[-1] == weight.shape[-2] and rows.device == weight.device
    return fits and rows.dtype == weight.dtype in _PRODUCT_DTYPES and not _is_ours(rows)


def _is_ours(value: object) -> bool:
    return isinstance(value, ShrunkWeight | ReadOnly)


def _by_values(op: Any, args: Any, kwargs: Any) -> Any:
    if any(map(_is_ours, compat.written_by(op, args, kwargs))):
        raise _refusal(op)
    plain, named = compat.map_tensors(
        lambda one: one.dequantize() if _is_ours(one) else one, (args, kwargs)
    )
    result = op(*plain, **named)
    if not (op.is_view and _is_ours(args[0])):
        return result
    with _like(args[0], op):
        return compat.map_tensors(ReadOnly, result)


def _refusal(write: object) -> RuntimeError:
    return RuntimeError(
        f"fxcast: {write} would write to a shrunk weight, which holds only codes. Change the "
        "weight before `fxcast.shrink`, or replace it: `layer.weight = "
        "nn.Parameter(layer.weight.dequantize())`"
    )


def _values_of_rows(*args: Any) -> Tensor:
    *parts, which, depth, dtype = args
    return Coded(*parts).rows(which, depth).values()[:, :depth].to(dtype).contiguous()


_ROWS = define(
    "shrunk_rows(Tensor codes, Tensor scales, Tensor? factors, Tensor? means, Tensor which,"
    " int depth, ScalarType dtype) -> Tensor",
    _values_of_rows,
    lambda *args: args[0].new_empty((args[-3].shape[0], args[-2]), dtype=args[-1]),
    torch.Tag.needs_contiguous_strides,
)


def _product_across(rows: Tensor, *args: Any) -> Tensor:
    *parts, depth = args
    return multiply(rows, Coded(*parts).decoded(slice(0, rows.shape[-1]), depth, rows.dtype))


_ACROSS = define(
    "shrunk_across(Tensor rows, Tensor codes, Tensor scales, Tensor? factors, Tensor? means,"
    " int depth) -> Tensor",
    _product_across,
    lambda rows, *rest: rows.new_empty((*rows.shape[:-1], rest[-1])),
    torch.Tag.needs_contiguous_strides,
)
"""One op, so that no graph can keep the wide weight, or make it early."""

INLINED = {_ROWS: _values_of_rows}
"""For a tracer whose graph will be compiled, so that a lookup is one fused kernel."""

torch.serialization.add_safe_globals([ShrunkWeight, View])
