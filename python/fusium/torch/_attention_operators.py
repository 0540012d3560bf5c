"""Attention and its caches as PyTorch operators, for torch.compile and for tensors that need the dispatcher."""

from typing import Any

import torch
from torch import Tensor

from fusium import _native
from fusium._arrays import DTYPE_CODES, ELEMENTS, Arrays, Nibbles
from fusium._quantized import PER
from fusium.torch._direct_calls import call_directly
from fusium.torch._host import TORCH
from fusium.torch._stats import SERVED


def flattened(arrays: Arrays, nibbles: Nibbles) -> tuple[str, list[Tensor], list[int]]:
    """Returns the names, the tensors, and the place, type and columns of each 4-bit one: what an operator can take."""
    numbers = [number for i, name in enumerate(arrays) if name in nibbles for number in (i, *nibbles[name])]
    return " ".join(list(arrays)), list(arrays.values()), numbers


def restored(names: str, tensors: list[Tensor], numbers: list[int]) -> tuple[Arrays, Nibbles]:
    """Undoes `flattened`."""
    keys = names.split()
    nibbles = {keys[numbers[i]]: (numbers[i + 1], numbers[i + 2]) for i in range(0, len(numbers), 3)}
    return dict(zip(keys, tensors, strict=True)), nibbles


def _sdpa_output(arrays: Arrays, nibbles: Nibbles, dtype: torch.dtype) -> Tensor:
    """Allocates the operator's output, by a rule that holds for symbolic sizes too."""
    q: Tensor = arrays["q"]
    k, v = arrays["k"], arrays["v"]
    batches: list[Any] = [k.shape[:-3], v.shape[:-3]]
    if "q_offsets" in arrays:
        batches = []
    elif "kv_offsets" in arrays:
        batches = [(arrays["kv_offsets"].numel() - 1,)]
    elif "page_table" in arrays:
        batches = [arrays["page_table"].shape[:-1]]
    heads = [t.shape[-3] for t in (q, k, v) if t.dim() > 2]
    leading = q.shape[:-3]
    if not all(type(size) is int for batch in (leading, *batches) for size in batch) or set(batches) - {leading}:
        leading = torch.broadcast_shapes(leading, *batches)  # It is slow.
    rows = (*leading, *([max(heads)] if heads else [1] if leading else []), q.shape[-2])
    columns = nibbles["v"][1] if "v" in nibbles else v.shape[-1]
    if q.dim() == len(rows) + 1 > 2 and q.stride(-3) < q.stride(-2):
        return q.new_empty((*rows[:-2], rows[-1], rows[-2], columns), dtype=dtype).transpose(-3, -2)
    return q.new_empty((*rows, columns), dtype=dtype)


def _sdpa(
    names: str,
    tensors: list[Tensor],
    numbers: list[int],
    causal: int,
    scale: float | None,
    invert_scale: bool,
    left: int | None,
    right: int | None,
    softcap: float | None,
    dropout: float,
    count: int,
    dtype: torch.dtype,
    counted: bool,
) -> list[Tensor]:
    """Returns the first `count` of the output, the LSE and its rest. The drop-in's calls are `counted`."""
    arrays, nibbles = restored(names, tensors, numbers)
    settings = causal, scale, invert_scale, left, right, softcap, dropout
    *results, engine = _native.sdpa(TORCH, arrays, nibbles, settings, count, _sdpa_output(arrays, nibbles, dtype))
    if counted:
        SERVED["sdpa", engine] += 1
    return results


sdpa = torch.library.custom_op("fusium::sdpa", _sdpa, mutates_args=())
call_directly(torch.ops.fusium.sdpa.default, _sdpa)


@sdpa.register_fake
def _(names: str, tensors: list[Tensor], numbers: list[int], *rest: Any) -> list[Tensor]:
    count, dtype, _ = rest[-3:]
    o = _sdpa_output(*restored(names, tensors, numbers), dtype)
    return [o, *(o.new_empty(o.shape[:-1], dtype=torch.float32) for _ in range(count - 1))]


@torch.library.custom_op("fusium::merge", mutates_args=())
def merge(names: str, parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    o, lse, _ = _native.merge(TORCH, restored(names, parts, [])[0], torch.empty_like(parts[0]))
    return o, lse


@merge.register_fake
def _(names: str, parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    return torch.empty_like(parts[0]), parts[1].new_empty(parts[1].shape)


@torch.library.custom_op("fusium::store", mutates_args=("cache",))
def store(names: str, inputs: list[Tensor], cache: list[Tensor], numbers: list[int]) -> None:
    _native.store(TORCH, *restored(names, inputs + cache, numbers))


@torch.library.custom_op("fusium::quantize", mutates_args=())
def quantize(
    x: Tensor, dtype: int, per: int | None, columns: int, scale_dtype: int, zero_point_dtype: int | None
) -> list[Tensor]:
    return _native.quantize(TORCH, x, (dtype, per, columns, scale_dtype, zero_point_dtype))[:-1]


@quantize.register_fake
def _(x: Tensor, dtype: int, per: int | None, columns: int, *side_dtypes: int | None) -> list[Tensor]:
    def empty(shape: Any, code: int) -> Tensor:
        last = (shape[-1] + 1) // 2 if code in (DTYPE_CODES["u4"], DTYPE_CODES["s4"]) else shape[-1]
        return x.new_empty((*shape[:-1], last), dtype=getattr(torch, list(ELEMENTS.values())[code]))

    if per is None:
        groups = [*x.shape[:-1], x.shape[-1] // columns]
    else:
        own = {"token": range(-x.dim(), -1), "channel": (-3, -1), "head": (-3,), "tensor": ()}[PER[per]]
        groups = [x.shape[d] if d in own else 1 for d in range(-x.dim(), 0)]
    return [empty(x.shape, dtype), *(empty(groups, code) for code in side_dtypes if code is not None)]
