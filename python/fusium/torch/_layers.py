"""Runs and counts the drop-in's linear layers and convolutions."""

from typing import Any

from torch import Tensor

from fusium import _native
from fusium._errors import Error
from fusium._options import Geometry, PostOps
from fusium.torch._frozen import FROZEN
from fusium.torch._host import TORCH
from fusium.torch._operators import allows_tf32
from fusium.torch._stats import SERVED

X, WEIGHT, BIAS = range(3)


def run_layer(
    x: Tensor,
    weight: Any,
    bias: Tensor | None,
    ops: PostOps,
    operands: list[Tensor],
    geometry: Geometry | None = None,
    out: Tensor | _native.Layout | None = None,
) -> Tensor:
    """Is a convolution, or a linear layer if there is no geometry."""
    name = "linear" if geometry is None else "conv"
    if bias is not None and bias.dtype is not x.dtype:
        raise Error(f"{name}: the bias is {bias.dtype}; expected {x.dtype}, the type of the input")
    if FROZEN and isinstance(weight, Tensor) and (frozen := FROZEN.get(weight.data_ptr())) is not None:
        weight = frozen.as_seen_by(weight)
    result, engine = _native.weighted(TORCH, x, weight, bias, ops, operands, geometry, allows_tf32(x, geometry), out)
    SERVED[name, engine] += 1
    return result  # type: ignore[no-any-return]


def run_gradient(
    which: int,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry | None = None,
    out: Tensor | _native.Layout | None = None,
) -> Tensor:
    """Returns the gradient of X, WEIGHT or BIAS, by default laid out like it."""
    result, engine = _native.weighted_gradient(TORCH, which, dy, x, weight, geometry, allows_tf32(dy, geometry), out)
    SERVED["linear_backward" if geometry is None else "conv_backward", engine] += 1
    return result  # type: ignore[no-any-return]


def stand_in(like: Tensor, *shape: int) -> Tensor:
    """Returns an operand of `run_gradient` that is not read."""
    return like.new_empty_strided(shape, [0] * len(shape))
