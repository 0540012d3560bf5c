"""Attention, and the joining of its partial results."""

import secrets
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from fusium import _lazy, _native
from fusium._arrays import Arrays, Nibbles, is_torch
from fusium._errors import Error
from fusium._hosts import host_of
from fusium._quantized import Quantized

Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]
Settings = tuple[int, float | None, bool, int | None, int | None, float | None, float]
"""The options that are not arrays: causal, scale, invert_scale, the window's two sides, softcap and dropout."""

_CAUSAL = {False: 0, True: 1, "top_left": 1, "bottom_right": 2}
_OPTIONAL = ("mask", "alibi", "sinks", "q_lengths", "kv_lengths", "q_offsets", "kv_offsets", "page_table")
_LONGEST = 1 << 62


def sdpa(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: Causal = False,
    scale: Any = None,
    invert_scale: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    page_table: Any = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Computes attention, softmax(scale * q k^T) v. The options combine, and all arrays are on q's device.

    Args:
        q: (..., Hq, Lq, D), in any strides.
        k: (..., Hkv, Lkv, D), or a `Quantized` of that shape. Hkv divides Hq, and the dimensions before it broadcast.
        v: (..., Hkv, Lkv, Dv), likewise. If it is k[..., :Dv], it is read only once.
        mask: Boolean (true attends), or added to the scores in float32 or q's type. Broadcasts to (..., Hq, Lq, Lkv).
        causal: True or "top_left" lets query i see keys 0 to i. With "bottom_right" the last query of each sequence
            sees all its keys. Beside lengths or pages, True is refused as a likely mistake.
        scale: A number or an array of one element; 1 / sqrt(D) by default.
        invert_scale: Divide by `scale` instead.
        window: (left, right): the keys that a query sees on each side of the diagonal. None leaves a side open.
        softcap: A scaled score s becomes softcap * tanh(s / softcap), before any mask.
        alibi: (..., Hq). Takes slope * |distance from the diagonal| off each score.
        sinks: (..., Hq). A logit that joins only the softmax's sum.
        dropout: The probability that a weight is zeroed. The others are divided by 1 - dropout.
        seed: Chooses dropout's mask: an integer, (seed, offset), or an int64 array of those two. By default each call
            draws one, from PyTorch's generator if q is a tensor.
        q_lengths: int32 or int64, one for each batch entry. Rows past it get zeros.
        kv_lengths: Likewise. What lies past it never affects a result.
        q_offsets: (B + 1,): where each sequence starts in a packed q of shape (Hq, tokens, D).
        kv_offsets: The same for k and v.
        page_table: (B, pages). k and v are then pools of shape (pool, Hkv, page size, D).
        return_lse: Also return the natural log of each row's sum of exponentials: (..., Hq, Lq), in float32.
        out: Where to write the result, in its own type and strides.

    Returns:
        (..., Hq, Lq, Dv), of q's kind and laid out like q; or that and the LSE. On PyTorch tensors both are
        differentiable in q, k, v, an additive mask and the sinks.
    """
    optional: tuple[Any, ...] = ()
    if not (mask is alibi is sinks is q_lengths is kv_lengths is q_offsets is kv_offsets is page_table is None):
        optional = mask, alibi, sinks, q_lengths, kv_lengths, q_offsets, kv_offsets, page_table
    arrays, nibbles, settings = sdpa_arguments(q, k, v, optional, causal, scale, invert_scale, window, softcap, dropout)
    if is_torch(q):
        if dropout:
            arrays["seed"] = _lazy.tensors.seed_tensor(q, seed)
        return _lazy.tensors.sdpa(arrays, nibbles, settings, return_lse, out)

    host = host_of(q)
    if dropout:
        numbers = seed_numbers(secrets.randbits(64) if seed is None else seed)
        arrays["seed"] = seed if numbers is None else host.upload(np.array(numbers, np.uint64).view(np.int64))
    target = None if out is None else host.lend("out", out, written=True)
    results = _native.sdpa(host, host.lend_all(arrays), nibbles, settings, 2 if return_lse else 1, target)
    results = host.finish(results[:-1]) if out is None else [out, *host.finish(results[1:-1])]
    return (results[0], results[1]) if return_lse else results[0]


def merge(outputs: Iterable[Any], lses: Iterable[Any]) -> tuple[Any, Any]:
    """Joins the results of attention over separate sets of keys into that over all of them.

    Args:
        outputs: Any number of arrays (..., Dv), of one shape and type; or one array that stacks them.
        lses: Their LSEs, as `sdpa` returns them. Where one is -inf, that row of its output is ignored.

    Returns:
        The output, laid out like the first, and its LSE.
    """
    parts = merge_arguments(outputs, lses)
    first = parts["outputs[0]"]
    if is_torch(first):
        results = _lazy.tensors.merge(parts)
        return results[0], results[1]

    host = host_of(first)
    o, lse = host.finish(_native.merge(host, host.lend_all(parts), None)[:-1])
    return o, lse


def sdpa_arguments(
    q: Any,
    k: Any,
    v: Any,
    optional: Sequence[Any],
    causal: Causal,
    scale: Any,
    invert_scale: bool,
    window: Window | None,
    softcap: float | None,
    dropout: float,
) -> tuple[Arrays, Nibbles, Settings]:
    """Returns them as the native module takes them. `optional` has the arrays that _OPTIONAL names, or is empty."""
    arrays = {"q": q, "k": k, "v": v}
    nibbles: Nibbles = {}
    if causal not in _CAUSAL:
        raise Error(f"causal is {causal!r}; expected False, True, 'top_left' or 'bottom_right'")
    if optional:
        _add_optional(arrays, optional, causal)
    if type(k) is Quantized:
        _add_quantized(arrays, nibbles, "k")
    if type(v) is Quantized:
        _add_quantized(arrays, nibbles, "v")
    if scale is not None and not isinstance(scale, (float, int, Real)):
        arrays["scale"], scale = scale, None
    if softcap is not None and not isinstance(softcap, (float, int, Real)):
        raise Error(f"softcap is a {type(softcap).__name__}; expected a number")
    if not isinstance(dropout, (float, int, Real)) or not 0 <= dropout <= 1:
        raise Error(f"dropout is {dropout!r:.60}; expected a probability, from 0 to 1")
    left, right = (None, None) if window is None else _sides(window)
    return arrays, nibbles, (_CAUSAL[causal], scale, bool(invert_scale), left, right, softcap, float(dropout))


def seed_numbers(seed: Any) -> tuple[int, int] | None:
    """Returns the seed and the offset as unsigned 64-bit numbers, or None if `seed` is an array that holds them."""
    pair = seed if isinstance(seed, (tuple, list)) else (seed, 0)
    if len(pair) == 2 and all(isinstance(number, (int, Integral)) for number in pair):
        return int(pair[0]) % (1 << 64), int(pair[1]) % (1 << 64)
    if not hasattr(seed, "shape"):
        raise Error(f"seed is {seed!r:.60}; expected an integer, (seed, offset), or an int64 array of those two")
    return None


def merge_arguments(outputs: Iterable[Any], lses: Iterable[Any]) -> Arrays:
    """Returns each part's output and LSE in turn."""
    outputs, lses = list(outputs), list(lses)
    if not outputs or len(outputs) != len(lses):
        raise Error(
            f"there are {len(outputs)} outputs and {len(lses)} lses; expected as many of each, and at least one"
        )
    parts = {}
    for index, output in enumerate(outputs):
        parts[f"outputs[{index}]"], parts[f"lses[{index}]"] = output, lses[index]
    return parts


def _add_optional(arrays: Arrays, optional: Sequence[Any], causal: Causal) -> None:
    for name, array in zip(_OPTIONAL, optional, strict=True):
        if array is None:
            continue
        arrays[name] = array
        if causal and not isinstance(causal, str) and name in ("q_lengths", "kv_lengths", "page_table"):
            raise Error(f"causal is True beside {name}; expected 'bottom_right', as decoding needs, or 'top_left'")


def _add_quantized(arrays: Arrays, nibbles: Nibbles, name: str) -> None:
    parts, packed = arrays[name].arguments(name)
    arrays.update(parts)
    nibbles.update(packed)


def _sides(window: Any) -> Window:
    if isinstance(window, (tuple, list)) and len(window) == 2:
        left, right = window
        if all(side is None or (isinstance(side, (int, Integral)) and int(side) >= 0) for side in window):
            return None if left is None else min(left, _LONGEST), None if right is None else min(right, _LONGEST)
    raise Error(f"window is {window!r}; expected (left, right), each a number of keys or None for all")
