"""The error of fxcast's own lossy options, which the watched program does not apply.

Each tensor that an option would round is rounded on the side, as the option does it.
"""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from fxcast.codegen.codec import codec_for
from fxcast.codegen.formats import dtype_name
from fxcast.codegen.quant.balance import factors_for
from fxcast.codegen.quant.reference import rounded
from fxcast.codegen.quant.scheme import BLOCK, Scheme
from fxcast.debug import compat
from fxcast.debug.matrix_work import PRODUCTS
from fxcast.debug.record.graph_record import GraphRecord
from fxcast.debug.watch.call import floats
from fxcast.debug.watch.monitor import Monitor
from fxcast.debug.watch.ranges import relative_error
from fxcast.passes.graph.origin import call_name, origin_of

_OPTION_OF_PASS = {
    "scaled": "matmul",
    "keep": "weights",
    "saved": "activations",
    "collectives": "wire",
}
_SAMPLED_ROWS = 256

Roundings = dict[tuple[str, str], dict[str, tuple[Scheme, ...]]]
"""By source line and module, what each option rounds to in the forward."""


def roundings_in(records: list[GraphRecord]) -> Roundings:
    found: Roundings = defaultdict(dict)
    for stage in (stage for record in records for stage in record.stages):
        for one in stage.decisions:
            if one.schemes:
                found[one.source, one.module].setdefault(_OPTION_OF_PASS[stage.name], one.schemes)
    return dict(found)


class MeasuringInterpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, monitor: Monitor, roundings: Roundings) -> None:
        super().__init__(module)
        self._monitor, self._roundings = monitor, roundings

    def run_node(self, n: fx.Node) -> Any:
        self._node = n
        return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._measured(args, super().call_function(target, args, kwargs))

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._measured(args, super().call_method(target, args, kwargs))

    def _measured(self, args: Any, result: Any) -> Any:
        origin, measures = origin_of(self._node), self._monitor.measures
        for option, schemes in self._roundings.get((origin.source, origin.module), {}).items():
            with self._monitor.lock, compat.without_modes():
                key = self._monitor.sites.current(), f'option "{option}"', schemes[0].name
                tensors = [
                    one.detach() for one in self._rounded_by(option, schemes[-1], args, result)
                ]
                if tensors and measures.is_due(key):
                    errors = map(_error, tensors[::-1], itertools.cycle(schemes[::-1]))
                    measures.add_error(key, max(errors))
        return result

    def _rounded_by(self, option: str, scheme: Scheme, args: Any, result: Any) -> list[Tensor]:
        """The matrices, each with the sum of its product along its rows."""
        name = call_name(self._node)
        if option == "activations":
            return [one for one in floats(result) if one.dim() > 1]
        if option == "wire":
            is_sent = name.startswith(("all_", "reduce_scatter"))
            return list(map(_in_one_row, floats(args)[:1])) if is_sent else []
        matrices = [one for one in floats(args) if one.dim() > 1][-2:]
        if name not in PRODUCTS or not matrices:
            return []
        matrices[-1] = matrices[-1] if name == "linear" else matrices[-1].mT
        if scheme.is_balanced and matrices[0].shape[-1] == matrices[-1].shape[-1]:
            factors = factors_for(scheme, matrices[-1].flatten(0, -2))
            matrices = [*(one * factors for one in matrices[:-1]), matrices[-1] / factors]
        return matrices if option == "matmul" else matrices[-1:]


def _in_one_row(tensor: Tensor) -> Tensor:
    return tensor.reshape(1, -1)[:, : _SAMPLED_ROWS * BLOCK]


def _error(matrices: Tensor, scheme: Scheme) -> float:
    rows = matrices.flatten(0, -2)[:_SAMPLED_ROWS]
    return relative_error(rounded(rows, scheme), rows) if rows.numel() else 0.0


def wire_error(values: Tensor, dtype: torch.dtype) -> float:
    return float(codec_for(dtype_name(dtype)).sampled_error(values.flatten()).nan_to_num(0, 0, 0))
