"""Making and filling attention's caches."""

from typing import Any

from fusium import _lazy, _native
from fusium._arrays import Arrays, Nibbles, is_torch
from fusium._hosts import host_of
from fusium._quantized import Group, Quantized, Request


def quantize(
    x: Any, dtype: str, group: Group = "token", *, scale_dtype: str | None = None, zero_points: bool | str | None = None
) -> Quantized:
    """Quantizes keys or values, with scales that leave nothing clipped.

    Args:
        x: (..., H, L, D).
        dtype: "s8", "u8", "s4" or "u4".
        group: A number of neighbouring columns that divides D; or "token", "channel", "head" or "tensor". The scales of
            the last three are shared by all tokens and batch entries.
        scale_dtype: "f16", "bf16" or "f32"; by default x's.
        zero_points: Whether there are any, by default for unsigned data; or their type, by default the data's.

    Returns:
        Contiguous arrays of x's kind, which `sdpa` takes as k or v and `store` as a cache.
    """
    if is_torch(x):
        request = Request.of(x, dtype, group, scale_dtype, zero_points)
        return request.result(_lazy.tensors.quantize(x, request.format))

    host = host_of(x)
    array = host.lend("x", x)
    request = Request.of(array, dtype, group, scale_dtype, zero_points)
    return request.result(host.finish(_native.quantize(host, array, request.format)[:-1]))


def store(cache: Any, new: Any, positions: Any, page_table: Any = None) -> None:
    """Writes tokens into a cache, in place.

    Args:
        cache: (B, H, L, D), or a pool (pool, H, page size, D) with `page_table`. If it is a `Quantized`, scales and
            zero points that vary by token are computed, and those that tokens share are used as they stand.
        new: (B, H, T, D).
        positions: int32 or int64: (B,) for each entry's first token, or (B, T) for every token. One that is negative,
            past the cache's end or on a page outside the pool is skipped.
        page_table: (B, pages), as for `sdpa`.
    """
    arrays, nibbles = store_arguments(cache, new, positions, page_table)
    written = [name for name in arrays if name.startswith("cache")]
    if is_torch(new):
        _lazy.tensors.store(arrays, nibbles, written)
    else:
        host = host_of(new)
        _native.store(host, host.lend_all(arrays, written), nibbles)
        host.finish()


def store_arguments(cache: Any, new: Any, positions: Any, page_table: Any) -> tuple[Arrays, Nibbles]:
    """Returns them as the native module takes them, with the cache last."""
    arrays = {"new": new, "positions": positions}
    if page_table is not None:
        arrays["page_table"] = page_table
    parts, nibbles = cache.arguments("cache") if isinstance(cache, Quantized) else ({"cache": cache}, {})
    arrays.update(parts)
    return arrays, nibbles
