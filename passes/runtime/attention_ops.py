"""The op that the pass `attention` puts into graphs."""

from fxcast.codegen.cpu import attention
from fxcast.codegen.custom_ops import define

ATTENTION = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float scale)"
    " -> Tensor",
    attention.attend,
    attention.empty_result,
)
