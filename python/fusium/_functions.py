"""The operations as functions."""

from typing import Any, Literal

from fusium import _native
from fusium._arrays import NUMPY, as_numpy, restorer
from fusium._errors import Error

_CAUSAL = {False: 0, True: 1, "top_left": 1, "bottom_right": 2}


def sdpa(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | Literal["top_left", "bottom_right"] = False,
    scale: float | None = None,
    invert_scale: bool = False,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Computes attention, softmax(scale * q k^T) v.

    Args:
        q: (..., Hq, Lq, D), in any strides.
        k: (..., Hkv, Lkv, D). Hkv divides Hq, and the dimensions before it broadcast.
        v: (..., Hkv, Lkv, Dv).
        causal: True or "top_left" lets query i see keys 0 to i. With "bottom_right" the last query sees every key.
        scale: 1 / sqrt(D) by default.
        invert_scale: Divide by `scale` instead.
        return_lse: Also return the natural log of each row's sum of exponentials: (..., Hq, Lq), in float32.
        out: Where to write the result, in its own type and strides.

    Returns:
        (..., Hq, Lq, Dv), of q's kind and laid out like q; or that and the LSE.
    """
    alignment = _CAUSAL.get(causal)
    if alignment is None:
        raise Error(f"causal is {causal!r}; expected False, True, 'top_left' or 'bottom_right'")
    if hasattr(q, "__torch_function__"):
        import fusium.torch._tensors as tensors  # noqa: PLC0415 (PyTorch is optional)

        return tensors.sdpa(q, k, v, alignment, scale, invert_scale, return_lse, out)

    inputs = as_numpy("q", q), as_numpy("k", k), as_numpy("v", v)
    target = None if out is None else as_numpy("out", out, written=True)
    results = _native.sdpa(NUMPY, *inputs, alignment, scale, invert_scale, return_lse, target)
    restore = restorer(q)
    o = restore(results[0]) if out is None else out
    return (o, restore(results[1])) if return_lse else o
