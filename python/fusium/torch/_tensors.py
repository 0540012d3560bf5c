"""Fusium's functions on PyTorch tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusium import _native
from fusium._arrays import Shape
from fusium._errors import Error


class TorchHost:
    """PyTorch's allocator and thread limit."""

    _dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: int) -> Tensor:
        return like.new_empty_strided(shape, strides, dtype=self._dtypes[dtype])

    def threads(self) -> int:
        return torch.get_num_threads()


TORCH = TorchHost()
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def wants_gradient(*tensors: Tensor) -> bool:
    """Says whether autograd, backward or forward, is following any of the tensors."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def _all_plain(*tensors: Any) -> bool:
    """Says whether these are just strided memory, which the native module can take without the dispatcher."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or tensor.is_neg():
            return False
    return not wants_gradient(*tensors)


def _check(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise Error(f"'{name}' is a {type(tensor).__name__}; expected a PyTorch tensor, as the first input is")
        if wants_gradient(tensor):
            raise Error(f"'{name}' needs a gradient, and Fusium has only the forward pass", "unsupported")


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, causal: int, scale: float | None, invert_scale: bool, return_lse: bool, out: Any
) -> Any:
    """Is fusium.sdpa."""
    if _all_plain(q, k, v) and (out is None or _all_plain(out)):
        results = _native.sdpa(TORCH, q, k, v, causal, scale, invert_scale, return_lse, out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return (results[0], results[1]) if return_lse else results[0]

    _check(q=q, k=k, v=v, out=q if out is None else out)
    o, lse = _sdpa_operator(q, k, v, causal, scale, invert_scale, return_lse, q.dtype if out is None else out.dtype)
    o = o if out is None else out.copy_(o)
    return (o, lse) if return_lse else o


def _sdpa_results(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Allocates the operator's results, by a rule that holds for symbolic sizes too."""
    leading = torch.broadcast_shapes(*(t.shape[:-3] for t in (q, k, v)))
    heads = [t.shape[-3] for t in (q, k, v) if t.dim() > 2]
    rows = (*leading, *([max(heads)] if heads else []), q.shape[-2])
    if q.dim() == len(rows) + 1 > 2 and q.stride(-3) < q.stride(-2):
        o = q.new_empty((*rows[:-2], rows[-1], rows[-2], v.shape[-1]), dtype=dtype).transpose(-3, -2)
    else:
        o = q.new_empty((*rows, v.shape[-1]), dtype=dtype)
    return o, q.new_empty(rows if return_lse else (0,), dtype=torch.float32)


@torch.library.custom_op("fusium::sdpa", mutates_args=())
def _sdpa_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: int,
    scale: float | None,
    invert_scale: bool,
    return_lse: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    o, no_lse = _sdpa_results(q, k, v, False, dtype)
    results = _native.sdpa(TORCH, q, k, v, causal, scale, invert_scale, return_lse, o)
    return o, results[1] if return_lse else no_lse


@_sdpa_operator.register_fake
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: int,
    scale: float | None,
    invert_scale: bool,
    return_lse: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    return _sdpa_results(q, k, v, return_lse, dtype)
