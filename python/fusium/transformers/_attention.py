"""The attention function of transformers' interface."""

from typing import Any

import torch
from torch import Tensor

import fusium
from fusium._errors import Error
from fusium.transformers._cache import Stored
from fusium.transformers._patterns import Pattern

_REFUSED = {"indices": "sparse attention", "block_indices": "sparse attention", "sinks": "a sink for each query"}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Pattern | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, L, D), or what a quantized cache has stored. Returns (B, L, H, Dv), and no weights."""
    for name, feature in _REFUSED.items():
        if rest.get(name) is not None:
            raise Error(f"{type(module).__name__} uses {feature}; expected another attn_implementation", "unsupported")
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    inputs: list[Any] = [x.quantized if isinstance(x, Stored) else x.to(dtype) for x in (query, key, value)]
    q, k, v = inputs

    options = _visibility(module, attention_mask, rest)
    if position_bias is not None:
        if "q_offsets" in options and isinstance(attention_mask, Pattern):
            options = {"mask": attention_mask.dense()}
        options["mask"] = _biased(options.get("mask"), position_bias)
    elif (
        rest.get("cu_seq_lens_q") is not None and options.keys() - {"window"} == {"causal"} and k.shape[2] == q.shape[2]
    ):
        options |= {"q_offsets": rest["cu_seq_lens_q"], "kv_offsets": rest["cu_seq_lens_k"]}
    if (mask := options.get("mask")) is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        options["mask"] = mask.float() if mask.is_floating_point() else mask.bool()

    packed = "q_offsets" in options
    if packed:
        q, k, v = (x.transpose(0, 1).flatten(1, 2) for x in (q, k, v))
    o = fusium.sdpa(q, k, v, scale=scaling, softcap=softcap or None, sinks=s_aux, dropout=dropout, **options)
    o = o.transpose(-3, -2)
    return (o.unflatten(0, (len(query), -1)) if packed else o).contiguous(), None


def _visibility(module: torch.nn.Module, mask: Pattern | Tensor | None, rest: dict[str, Any]) -> dict[str, Any]:
    if isinstance(mask, Pattern):
        return dict(mask.options)
    if mask is not None and mask.dim() > 2:
        return {"mask": mask}
    # The model has made no mask of its own, or only one of padding, so the layer says the rest.
    options: dict[str, Any] = {} if mask is None else {"mask": mask[:, None, None]}
    causal = rest.get("is_causal")
    if getattr(module, "is_causal", False) if causal is None else causal:
        options["causal"] = "bottom_right"
    if (size := rest.get("sliding_window")) is not None:
        options["window"] = size - 1, size - 1
    return options


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias + mask if mask.is_floating_point() else bias.masked_fill(~mask.bool(), -torch.inf)
