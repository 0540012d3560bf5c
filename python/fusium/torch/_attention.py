"""Serves aten::scaled_dot_product_attention."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from fusium import _native
from fusium._arrays import Arrays
from fusium._attention import Settings
from fusium._errors import Error
from fusium._native import MAX_HEAD_SIZE
from fusium.torch import _attention_gradients, _attention_operators
from fusium.torch._attention_operators import flattened
from fusium.torch._host import TORCH
from fusium.torch._routes import DECOMPOSED, DENSE, NESTED, Route
from fusium.torch._stats import SERVED
from fusium.torch._tensors import seed_tensor, wants_gradient

_MASK_COLUMNS = 256
_MATH = SDPBackend.MATH.value


def _backend_is_chosen() -> bool:
    flags = torch._C
    return not (
        flags._get_flash_sdp_enabled() and flags._get_mem_efficient_sdp_enabled() and flags._get_math_sdp_enabled()
    )


def _dropout_mask(weights: Tensor, settings: Settings, seed: Tensor) -> Tensor:
    """Returns which of the weights dropout keeps. Flat attention to the rows of an identity matrix shows them."""
    rows, keys = weights.shape[:-1], weights.shape[-1]
    zero = weights.new_zeros((), dtype=torch.float32)
    positions = torch.arange(keys, device=weights.device)
    arrays = {"q": zero.expand(*rows, 1), "k": zero.expand(keys, 1), "seed": seed}
    flat = 0, None, False, None, None, None, settings[-1]
    parts = [
        _native.sdpa(TORCH, arrays | {"v": (positions[:, None] == some).float()}, {}, flat, 1, None)[0] != 0
        for some in positions.split(_MASK_COLUMNS)
    ]
    return torch.cat(parts, -1)


def _formula(arrays: Arrays, settings: Settings) -> Tensor:
    """Is a served call again, on PyTorch's math backend, which can be differentiated twice and batched."""
    mask = arrays.get("mask")
    causal, scale, *_, dropout = settings
    dtype, heads = arrays["o"].dtype, arrays["o"].shape[-3:-2]
    q, k, v = (_with_heads(arrays[name].float(), heads) for name in "qkv")
    if mask is not None:
        mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    q = q.expand(*arrays["o"].shape[:-2], -1, -1)
    weights = torch.ops.aten._scaled_dot_product_attention_math(q, k, v, mask, 0.0, bool(causal), scale=scale)[1]
    if dropout:
        weights = weights * _dropout_mask(weights, settings, arrays["seed"]) * (1 / (1 - dropout) if dropout < 1 else 0)
    result: Tensor = (weights @ v).to(dtype)
    return result


def _with_heads(tensor: Tensor, heads: torch.Size) -> Tensor:
    """Repeats each head for its group."""
    if tensor.dim() < 3 or tensor.shape[-3] in (1, heads[0]):
        return tensor
    return tensor.repeat_interleave(heads[0] // tensor.shape[-3], -3)


def _stock_is_math(arrays: Arrays, settings: Settings, enable_gqa: bool) -> bool:
    """Says whether PyTorch would take its math backend, whose output is contiguous and which keeps no mask."""
    call = arrays["q"], arrays["k"], arrays["v"], arrays.get("mask"), settings[-1], bool(settings[0])
    return torch._fused_sdp_choice(*call, enable_gqa=enable_gqa) == _MATH


def _traced_stock_is_math(arrays: Arrays, settings: Settings, enable_gqa: bool) -> bool:
    """Knows the usual reasons. PyTorch cannot be asked about the tensors that it traces with."""
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    shared = 1 if enable_gqa else 2
    if any(x.dim() != 4 or x.stride(-1) != 1 or x.shape[:shared] != q.shape[:shared] for x in (q, k, v)):
        return True
    trains_mask = "mask" in arrays and arrays["mask"].requires_grad
    return bool(q.is_cpu and (settings[-1] != 0 or q.shape[-1] != v.shape[-1] or trains_mask))


def _compact_copy(mask: Tensor) -> Tensor:
    """Copies only once what the mask repeats by a stride of zero."""
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())].clone().expand_as(mask)


def _run(arrays: Arrays, settings: Settings, enable_gqa: bool) -> Tensor:
    o: Tensor
    if wants_gradient(*arrays.values()):
        # The backward pass reads the mask and the output. Where PyTorch's does not, callers may overwrite theirs.
        math, mask = _stock_is_math(arrays, settings, enable_gqa), arrays.get("mask")
        if mask is not None and (mask.dtype == torch.bool or (math and not mask.requires_grad)):
            arrays = arrays | {"mask": _compact_copy(mask)}
        o, _, engine = _attention_gradients.attend(arrays, settings, _formula)
        o = o.clone(memory_format=torch.contiguous_format) if math else o
    else:
        o, engine = _native.sdpa(TORCH, arrays, {}, settings, 1, None)
        if not o.is_contiguous() and _stock_is_math(arrays, settings, enable_gqa):
            o = o.contiguous()
    SERVED["sdpa", engine] += 1
    return o


def _translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Arrays, Settings, bool]:
    """Takes the operator's arguments, or raises the reason for leaving the call to PyTorch."""
    arrays = {"q": query, "k": key, "v": value}
    if attn_mask is not None:
        # Some of PyTorch's backends take these and others raise.
        if is_causal or attn_mask.dim() < 2:
            raise Error("sdpa: its attn_mask is beside is_causal, or has fewer than two dimensions", "unsupported")
        arrays["mask"] = attn_mask
    if forward_ad._current_level >= 0 and wants_gradient(*arrays.values()):
        raise Error("sdpa: it needs a gradient under forward-mode AD", "unsupported")
    if _backend_is_chosen():
        raise Error("sdpa: a backend is chosen with sdpa_kernel", "unsupported")
    q, k, v = query.shape, key.shape, value.shape
    if len(q) > 2 and len(k) > 2 and len(v) > 2:
        heads, kv_heads = q[-3], max(k[-3], v[-3])
        if heads != kv_heads and (heads == 1 if enable_gqa else 1 not in (heads, kv_heads)):
            raise Error("sdpa: the numbers of heads do not agree with enable_gqa")
    elif enable_gqa:
        raise Error("sdpa: enable_gqa needs a dimension of heads")
    return arrays, (int(is_causal), scale, False, None, None, None, dropout_p), enable_gqa


def _serve(*args: Any, **kwargs: Any) -> Tensor:
    arrays, settings, enable_gqa = _translate(*args, **kwargs)
    if settings[-1] == 0:
        return _run(arrays, settings, enable_gqa)
    query = arrays["q"]
    generator = torch.cuda.default_generators[query.get_device()] if query.is_cuda else torch.default_generator
    state = None if query.is_cuda and torch.cuda.is_current_stream_capturing() else generator.get_state()
    try:
        return _run(arrays | {"seed": seed_tensor(query, None)}, settings, enable_gqa)
    except Error:
        if state is not None:  # PyTorch then drops the weights that it would have without Fusium.
            generator.set_state(state)
        raise


def _trace(*args: Any, **kwargs: Any) -> Tensor:
    """What is traced cannot be handed back later, so this refuses what the engines would."""
    arrays, settings, enable_gqa = _translate(*args, **kwargs)
    q, v = arrays["q"], arrays["v"]
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32) or max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        raise Error(f"sdpa: it is not in f16, bf16 or f32, or has heads above {MAX_HEAD_SIZE}", "unsupported")
    count = 3 if wants_gradient(*arrays.values()) else 1
    if settings[-1] != 0:
        arrays["seed"] = seed_tensor(q, None)
    o: Tensor = _attention_operators.sdpa(*flattened(arrays, {}), *settings, count, q.dtype, True)[0]
    return o.contiguous() if _traced_stock_is_math(arrays, settings, enable_gqa) else o


ROUTE = Route(torch.ops.aten.scaled_dot_product_attention.default, _serve, _serve, _trace, DENSE + NESTED + DECOMPOSED)
