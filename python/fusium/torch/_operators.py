"""Linear layers and convolution as PyTorch operators, for torch.compile and for tensors that need the dispatcher."""

from typing import Any

import torch
from torch import Tensor

from fusium import _native
from fusium._options import BINARY, Geometry, PostOps
from fusium.torch._host import TORCH


def allows_tf32(x: Tensor, geometry: Geometry | None) -> bool:
    """Says what PyTorch's settings say for a convolution or, without a geometry, for a matrix product."""
    if x.dtype != torch.float32 or not x.is_cuda:
        return False
    return torch._C._get_fp32_precision_getter("cuda", "matmul" if geometry is None else "conv") == "tf32"


def trace_weighted(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ops: PostOps,
    operands: list[Tensor],
    geometry: Geometry | None,
    out: Tensor | None,
) -> Tensor:
    """Calls the operator, which takes flat lists and changes no tensor: what `accumulate` reads is an operand."""
    names, parameters, tensors, given_operands = [], [], [], iter(operands)
    for name, a, b in ops:
        if name == "accumulate" and a == 0:
            continue
        if name in BINARY:
            tensors.append(next(given_operands))
        elif name == "accumulate" and out is not None:
            tensors.append(out)
        given = [value for value in (a, b) if value is not None]
        names.append(f"{name}:{len(given)}")
        parameters += given
    stride, before, after, dilation, extra, groups, transposed = geometry or ([], [], [], [], [], 0, False)
    dtype = x.dtype if out is None else out.dtype
    result: Tensor = _weighted(
        x,
        weight,
        bias,
        " ".join(names),
        parameters,
        tensors,
        stride,
        before,
        after,
        dilation,
        extra,
        groups,
        transposed,
        dtype,
    )
    return result


def _weighted_result(x: Tensor, weight: Tensor, geometry: Geometry | None, dtype: torch.dtype) -> Tensor:
    """Allocates the operator's result, by a rule that holds for symbolic sizes too."""
    if geometry is None:
        return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)
    groups, transposed = geometry[5:]
    spatial = weight.dim() - 2
    sizes = []
    for axis in range(-spatial, 0):
        stride, before, after, dilation, extra = (values[max(axis, -len(values))] for values in geometry[:5])
        overhang = (weight.shape[axis] - 1) * dilation - before - after
        steps = x.shape[axis] - 1
        sizes.append(steps * stride + overhang + extra + 1 if transposed else (steps - overhang) // stride + 1)
    batch, channels = x.shape[: -spatial - 1], weight.shape[1] * groups if transposed else weight.shape[0]
    if x.stride(-spatial - 1) < x.stride(-1):
        return x.new_empty((*batch, *sizes, channels), dtype=dtype).movedim(-1, len(batch))
    return x.new_empty((*batch, channels, *sizes), dtype=dtype)


@torch.library.custom_op("fusium::weighted", mutates_args=())
def _weighted(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    names: str,
    parameters: list[float],
    operands: list[Tensor],
    stride: list[int],
    before: list[int],
    after: list[int],
    dilation: list[int],
    extra: list[int],
    groups: int,
    transposed: bool,
    dtype: torch.dtype,
) -> Tensor:
    ops: PostOps = []
    values = iter(parameters)
    for word in names.split():
        name, count = word.replace("accumulate", "add").split(":")
        ops.append((name, next(values) if int(count) > 0 else None, next(values) if int(count) > 1 else None))
    geometry = (stride, before, after, dilation, extra, groups, transposed) if stride else None
    out = _weighted_result(x, weight, geometry, dtype)
    _native.weighted(TORCH, x, weight, bias, ops, operands, geometry, allows_tf32(x, geometry), out)
    return out


@_weighted.register_fake
def _(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _weighted_result(x, weight, rest[4:11] if rest[4] else None, rest[11])
