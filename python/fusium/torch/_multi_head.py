"""Opens up the fast path of nn.MultiheadAttention, which would go round the other operators."""

import torch
from torch import Tensor
from torch.nn import functional

from fusium._errors import Error
from fusium.torch._routes import DENSE, NESTED, Route

_KEY_PADDING = 1


def _serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Its inputs are (batch, tokens, width). Whatever is not zero in the mask hides a key."""
    if query.dim() != 3 or query.numel() == 0 or not query.shape == key.shape == value.shape or width % heads:
        raise Error("multi-head attention: expected three batches of one shape that are not empty", "unsupported")
    if query is key is value:
        parts = list(functional.linear(query, weight, bias).chunk(3, -1))
    else:
        parts = list(map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask).logical_not()

    weights = None
    if need_weights:  # Fused attention never holds them.
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
        o = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        o = functional.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(o.transpose(1, 2).flatten(2), out_weight, out_bias), weights


ROUTE = Route(torch.ops.aten._native_multi_head_attention.default, _serve, stock=DENSE + NESTED)
