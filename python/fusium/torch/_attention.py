"""Serves aten::scaled_dot_product_attention."""

from typing import Any

import torch
from torch import Tensor

from fusium import _native
from fusium._errors import Error
from fusium.torch._host import TORCH
from fusium.torch._tensors import wants_gradient

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default


def _backend_is_chosen() -> bool:
    flags = torch._C
    return not (
        flags._get_flash_sdp_enabled() and flags._get_mem_efficient_sdp_enabled() and flags._get_math_sdp_enabled()
    )


def serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> list[Any]:
    """Returns the result and the engine's name, or raises the reason for leaving the call to PyTorch."""
    arrays = {"q": query, "k": key, "v": value}
    if attn_mask is not None:
        # Some of PyTorch's backends take these and others raise.
        if is_causal or attn_mask.dim() < 2:
            raise Error("sdpa: its attn_mask is beside is_causal, or has fewer than two dimensions", "unsupported")
        arrays["mask"] = attn_mask
    if dropout_p != 0:
        raise Error("sdpa: it has dropout", "unsupported")
    if wants_gradient(*arrays.values()):
        raise Error("sdpa: it needs a gradient", "unsupported")
    if _backend_is_chosen():
        raise Error("sdpa: a backend is chosen with sdpa_kernel", "unsupported")
    q, k, v = query.shape, key.shape, value.shape
    if len(q) > 2 and len(k) > 2 and len(v) > 2:
        heads, kv_heads = q[-3], max(k[-3], v[-3])
        if heads != kv_heads and (heads == 1 if enable_gqa else 1 not in (heads, kv_heads)):
            raise Error("sdpa: the numbers of heads do not agree with enable_gqa")
    elif enable_gqa:
        raise Error("sdpa: enable_gqa needs a dimension of heads")
    return _native.sdpa(TORCH, arrays, {}, (int(is_causal), scale, False, None, None, None), False, None)
