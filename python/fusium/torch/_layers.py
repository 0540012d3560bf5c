"""Linear layers, convolutions and their gradients on plain tensors. The drop-in's calls, `run_*`, are counted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusium import _native
from fusium._errors import Error
from fusium._options import Geometry, PostOps
from fusium.torch._frozen import FROZEN
from fusium.torch._host import TORCH
from fusium.torch._stats import SERVED

X, WEIGHT, BIAS = range(3)
LayoutRule = Callable[[Tensor, Tensor, Geometry], _native.Layout]
"""A function of x, the weight and the geometry. It is asked when a plan is built, not by the calls that reuse it."""


def allows_tf32(x: Tensor, geometry: Geometry | None) -> bool:
    """Says what PyTorch's settings say for a convolution or, without a geometry, for a matrix product."""
    if not x.is_cuda or x.dtype != torch.float32:
        return False
    return torch._C._get_fp32_precision_getter("cuda", "matmul" if geometry is None else "conv") == "tf32"


def gradient(which: int, dy: Tensor, x: Tensor, weight: Tensor, geometry: Geometry | None, out: Any) -> list[Any]:
    """Returns the gradient of X, WEIGHT or BIAS, and the engine's name."""
    return _native.weighted_gradient(TORCH, which, dy, x, weight, geometry, allows_tf32(dy, geometry), out)


def gradient_result(which: int, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Allocates an operator's gradient, by a rule that holds for symbolic sizes too."""
    return dy.new_empty(dy.shape[1 - weight.dim()]) if which == BIAS else torch.empty_like((x, weight)[which])


def run_layer(
    x: Tensor,
    weight: Any,
    bias: Tensor | None,
    ops: PostOps,
    operands: list[Tensor],
    geometry: Geometry | None = None,
    out: Tensor | _native.Layout | LayoutRule | None = None,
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
    out: Tensor | _native.Layout | LayoutRule | None = None,
) -> Tensor:
    """Returns the gradient of X, WEIGHT or BIAS, by default laid out like it."""
    result, engine = gradient(which, dy, x, weight, geometry, out)
    SERVED["linear_backward" if geometry is None else "conv_backward", engine] += 1
    return result  # type: ignore[no-any-return]


def stand_in(like: Tensor, *shape: int) -> Tensor:
    """Returns an operand of `run_gradient` that is not read."""
    return like.new_empty_strided(shape, [0] * len(shape))
