"""Fusium's functions on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusium import _native
from fusium._arrays import Arrays, Nibbles
from fusium._attention import Settings, seed_numbers
from fusium._constant import Constant
from fusium._errors import Error
from fusium._options import Geometry, PostOps
from fusium._quantized import Format
from fusium.torch import _attention_gradients, _attention_operators, _operators
from fusium.torch._attention_operators import flattened
from fusium.torch._host import TORCH, TorchHost
from fusium.torch._layers import allows_tf32

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def wants_gradient(*tensors: Tensor) -> bool:
    """Says whether autograd, backward or forward, is following any of the tensors."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def _all_plain(*tensors: Any, followed_too: bool = False) -> bool:
    """Says whether these are just strided memory, which the native module can take without the dispatcher."""
    if torch.compiler.is_compiling():
        return False
    followed = forward_ad._current_level >= 0
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or tensor.is_neg():
            return False
        followed = followed or tensor.requires_grad
    return followed_too or not (followed and wants_gradient(*tensors))


def _differentiable(name: str, tensor: Any) -> Tensor:
    """Checks an argument that may need a gradient in reverse mode."""
    if not isinstance(tensor, Tensor):
        raise Error(f"'{name}' is a {type(tensor).__name__}; expected a PyTorch tensor, as the first input is")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise Error(f"'{name}' needs a gradient in forward mode, and Fusium has only reverse mode", "unsupported")
    return tensor


def _check(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if wants_gradient(_differentiable(name, tensor)):
            raise Error(f"'{name}' needs a gradient, and this function has no backward pass", "unsupported")


def seed_tensor(q: Tensor, seed: Any) -> Any:
    """Returns dropout's seed and offset on q's device. Nothing comes from the host, so a CUDA graph can hold it."""
    if seed is None:
        return torch.randint(1 << 62, (2,), device=q.device)
    numbers = seed_numbers(seed)
    if numbers is None:
        return seed
    signed = [number - (number >> 63 << 64) for number in numbers]
    return torch.stack([torch.full((), number, dtype=torch.int64, device=q.device) for number in signed])


def sdpa(arrays: Arrays, nibbles: Nibbles, settings: Settings, return_lse: bool, out: Any) -> Any:
    """Is fusium.sdpa."""
    count = 2 if return_lse else 1
    if _all_plain(*arrays.values()) and (out is None or _all_plain(out)):
        results = _native.sdpa(TORCH, arrays, nibbles, settings, count, out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return (results[0], results[1]) if return_lse else results[0]

    o, *others = _dispatch_sdpa(arrays, nibbles, settings, count, out)
    o = o if out is None else out.copy_(o)
    return (o, others[0]) if return_lse else o


def _dispatch_sdpa(arrays: Arrays, nibbles: Nibbles, settings: Settings, count: int, out: Any) -> Sequence[Any]:
    """Gives a call to autograd or to the dispatcher. The results begin with `count` of the output and the LSE."""
    following = torch.is_grad_enabled()
    followed = [name for name, tensor in arrays.items() if _differentiable(name, tensor).requires_grad and following]
    for name in followed:
        if name not in _attention_gradients.DIFFERENTIABLE:
            raise Error(f"'{name}' needs a gradient; only q, k, v, the mask and the sinks have one", "unsupported")
    if followed and ("page_table" in arrays or "k.scales" in arrays or "v.scales" in arrays):
        raise Error(f"'{followed[0]}' needs a gradient, which a paged or quantized cache does not give", "unsupported")
    if out is None and _all_plain(*arrays.values(), followed_too=True):
        return _attention_gradients.attend(arrays, settings)
    dtype = (arrays["q"] if out is None else _differentiable("out", out)).dtype
    results: list[Tensor] = _attention_operators.sdpa(
        *flattened(arrays, nibbles), *settings, 3 if followed else count, dtype, False
    )
    return results


def merge(parts: Arrays) -> list[Any]:
    """Is fusium.merge."""
    if _all_plain(*parts.values()):
        return _native.merge(TORCH, parts, None)
    _check(**parts)
    return list(_attention_operators.merge(*flattened(parts, {})[:2]))


def store(arrays: Arrays, nibbles: Nibbles, written: list[str]) -> None:
    """Is fusium.store. The arrays that may be `written` come last."""
    if _all_plain(*arrays.values()):
        _native.store(TORCH, arrays, nibbles)
        torch.autograd.graph.increment_version([arrays[name] for name in written])
        return
    _check(**arrays)
    names, tensors, numbers = flattened(arrays, nibbles)
    _attention_operators.store(names, tensors[: -len(written)], tensors[-len(written) :], numbers)


def quantize(x: Tensor, form: Format) -> list[Tensor]:
    """Is fusium.quantize."""
    if _all_plain(x):
        return _native.quantize(TORCH, x, form)[:-1]
    _check(x=x)
    parts: list[Tensor] = _attention_operators.quantize(x, *form)
    return parts


def settled(tensor: Tensor) -> Tensor:
    """Returns the tensor's memory, once all that has been enqueued to write it is done."""
    tensor = tensor.detach().resolve_neg()
    if not _all_plain(tensor):
        raise Error(f"'weight' is a {type(tensor).__name__} that is not plain memory", "unsupported")
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


def host_for(bound: list[tuple[str, Any, bool]]) -> TorchHost:
    """Checks a plan's arrays, each with its name and whether it is written."""
    for name, tensor, written in bound:
        _check(**{name: tensor})
        if not _all_plain(tensor):
            raise Error(f"'{name}' is being traced, or is not plain memory", "unsupported")
        if written:
            torch.autograd.graph.increment_version(tensor)
    return TORCH


def weighted(
    x: Tensor, weight: Any, bias: Any, ops: PostOps, operands: list[Any], geometry: Geometry | None, out: Any
) -> Any:
    """Is fusium.conv, or fusium.linear if there is no geometry."""
    array = weight.array if isinstance(weight, Constant) else weight
    if _all_plain(x, array, *operands, x if bias is None else bias) and (out is None or _all_plain(out)):
        weight = weight if weight is array else weight.native
        tf32 = allows_tf32(x, geometry)
        result = _native.weighted(TORCH, x, weight, bias, ops, operands, geometry, tf32, out)[0]
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return result

    named = [("x", x), ("weight", array), ("bias", bias), ("out", out), *(("operand", t) for t in operands)]
    given = [
        _differentiable(name, tensor) for name, tensor in named if tensor is not None or name not in ("bias", "out")
    ]
    result = _operators.trace_weighted(x, array, bias, ops, operands, geometry, out, wants_gradient(*given))
    return result if out is None else out.copy_(result)
