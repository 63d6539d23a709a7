"""The ops that the pass `attention` puts into graphs."""

from fxcast.codegen.cpu import attention
from fxcast.codegen.custom_ops import define

_OPERANDS, _HOW = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask",
    "bool is_causal, float scale",
)

ATTENTION = define(
    f"attention({_OPERANDS}, {_HOW}) -> Tensor", attention.attend, attention.empty_result
)

ATTENTION_WITH_SUMS = define(
    f"attention_with_sums({_OPERANDS}, {_HOW}) -> (Tensor, Tensor)",
    attention.attend_with_sums,
    attention.empty_with_sums,
)

ATTENTION_BACKWARD = define(
    f"attention_backward(Tensor of_result, {_OPERANDS}, Tensor result, Tensor log_sums, {_HOW})"
    " -> (Tensor, Tensor, Tensor)",
    attention.gradients,
    attention.empty_gradients,
)
