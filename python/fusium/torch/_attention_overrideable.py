"""Serves the attention operators that PyTorch leaves for other backends to implement."""

from typing import Any

import torch
from torch import Tensor

from fusium import _native
from fusium._errors import Error
from fusium.torch._attention_gradients import run_gradients
from fusium.torch._host import TORCH
from fusium.torch._routes import Route
from fusium.torch._stats import SERVED
from fusium.torch._tensors import seed_tensor


def _serve(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """The results after the LSE are the backward pass's own. They carry the LSE's rest and dropout's seed."""
    if return_debug_mask:
        raise Error("sdpa: there is no debug mask", "unsupported")
    seed = seed_tensor(q, None) if dropout else q.new_zeros(2, dtype=torch.int64)
    arrays = {"q": q, "k": k, "v": v} | ({} if mask is None else {"mask": mask}) | ({"seed": seed} if dropout else {})
    settings = int(causal), scale, False, None, None, None, dropout
    o, lse, rest, engine = _native.sdpa(TORCH, arrays, {}, settings, 3, None)
    SERVED["sdpa", engine] += 1
    return o, lse, rest, None, q.shape[-2], k.shape[-2], seed[0].clone(), seed[1].clone(), None


def _serve_backward(d_o: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: Any = None) -> Any:
    mask, needs, o, lse, lse_rest, _, _, _, dropout, causal, *seed = rest
    given = {"q": q, "k": k, "v": v, "mask": mask, "o": o, "lse": lse, "lse_rest": lse_rest, "d_o": d_o}
    arrays = {name: tensor for name, tensor in given.items() if tensor is not None}
    if dropout:
        arrays["seed"] = torch.stack(seed)
    names = "q", "k", "v", "mask"
    wanted = [name for name, needed in zip(names, needs, strict=True) if needed and name in arrays]
    settings = int(causal), scale, False, None, None, None, dropout
    gradients = dict(zip(wanted, run_gradients(arrays, settings, wanted), strict=True))
    return tuple(map(gradients.get, names))


ROUTES = (
    Route(torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default, _serve, stock=()),
    Route(torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default, _serve_backward, stock=()),
)
