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


def _check(**tensors: Any) -> bool:
    """Refuses what is not a tensor or needs a gradient. Returns whether all are just strided memory."""
    plain = True
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise Error(f"'{name}' is a {type(tensor).__name__}; expected a PyTorch tensor, as the first input is")
        if wants_gradient(tensor):
            raise Error(f"'{name}' needs a gradient, and Fusium has only the forward pass", "unsupported")
        plain = plain and type(tensor) in _PLAIN_TYPES and not tensor.is_meta
    return plain and not torch.compiler.is_compiling() and not any(t.is_neg() for t in tensors.values())


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, causal: int, scale: float | None, invert_scale: bool, return_lse: bool, out: Any
) -> tuple[Tensor, Tensor]:
    """Returns the output and, if it is wanted, the LSE."""
    if _check(q=q, k=k, v=v) if out is None else _check(q=q, k=k, v=v, out=out):
        o, lse, _ = _native.sdpa(TORCH, q, k, v, causal, scale, invert_scale, return_lse, out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return o, lse
    # Tracing, subclasses and lazy views need the dispatcher.
    o, lse = _sdpa_operator(q, k, v, causal, scale, invert_scale, return_lse, q.dtype if out is None else out.dtype)
    return o if out is None else out.copy_(o), lse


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
    lse = _native.sdpa(TORCH, q, k, v, causal, scale, invert_scale, return_lse, o)[1]
    return o, lse if return_lse else no_lse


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
