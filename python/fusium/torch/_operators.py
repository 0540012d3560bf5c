"""Linear layers and convolution as PyTorch operators, for autograd, torch.compile and the dispatcher."""

from typing import Any

import torch
from torch import Tensor

from fusium import _native
from fusium._errors import Error
from fusium._options import BINARY, Geometry, PostOps
from fusium.torch import _post_operators
from fusium.torch._host import TORCH
from fusium.torch._layers import BIAS, WEIGHT, X, allows_tf32, gradient, gradient_result


def trace_weighted(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ops: PostOps,
    operands: list[Tensor],
    geometry: Geometry | None,
    out: Tensor | None,
    differentiated: bool,
) -> Tensor:
    """Calls the operators, which take flat lists and change no tensor: what `accumulate` reads is an operand."""
    steps: PostOps = []
    tensors, given_operands = [], iter(operands)
    for name, a, b in ops:
        if name != "accumulate":
            steps.append((name, a, b))
            tensors += [next(given_operands)] if name in BINARY else []
        elif a != 0 and out is not None:
            steps.append(("add", a, b))
            tensors.append(out)
    names = " ".join(f"{name}:{(a is not None) + (b is not None)}" for name, a, b in steps)
    parameters = [value for _, a, b in steps for value in (a, b) if value is not None]
    kept = _post_operators.kept(steps, [tensor.requires_grad for tensor in tensors]) if differentiated else []
    stride, before, after, dilation, extra, groups, transposed = geometry or ([], [], [], [], [], 0, False)
    dtype = x.dtype if out is None else out.dtype
    results: list[Tensor] = _weighted(
        x,
        weight,
        bias,
        names,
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
        kept,
    )
    return results[0]


def _post_ops(names: str, parameters: list[float]) -> PostOps:
    ops: PostOps = []
    values = iter(parameters)
    for word in names.split():
        name, count = word.split(":")
        ops.append((name, next(values) if int(count) > 0 else None, next(values) if int(count) > 1 else None))
    return ops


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
    kept: list[int],
) -> list[Tensor]:
    """Returns the result, and then the inputs of the post-ops whose indices are `kept`."""
    ops = _post_ops(names, parameters)
    geometry = (stride, before, after, dilation, extra, groups, transposed) if stride else None
    out = _weighted_result(x, weight, geometry, dtype)
    return _native.weighted(TORCH, x, weight, bias, ops, operands, geometry, allows_tf32(x, geometry), out, kept)[:-1]


@_weighted.register_fake
def _(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    return [_weighted_result(x, weight, rest[4:11] if rest[4] else None, rest[11]) for _ in range(1 + len(rest[12]))]


@torch.library.custom_op("fusium::weighted_backward", mutates_args=())
def weighted_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    wanted: list[bool],
    stride: list[int],
    before: list[int],
    after: list[int],
    dilation: list[int],
    extra: list[int],
    groups: int,
    transposed: bool,
) -> list[Tensor]:
    """Returns those that are wanted of the gradients of x, the weight and the bias."""
    geometry = (stride, before, after, dilation, extra, groups, transposed) if stride else None
    return [
        gradient(which, dy, x, weight, geometry, gradient_result(which, dy, x, weight))[0]
        for which in (X, WEIGHT, BIAS)
        if wanted[which]
    ]


@weighted_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], *_geometry: Any) -> list[Tensor]:
    return [gradient_result(which, dy, x, weight) for which in (X, WEIGHT, BIAS) if wanted[which]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, _, names, parameters, operands = inputs[:6]
    ctx.ops, ctx.geometry = _post_ops(names, parameters), inputs[6:13]
    ctx.shapes = [operand.shape for operand in operands]
    values = dict(zip([len(ctx.ops), *inputs[14]], output, strict=True))
    points = _post_operators.points(ctx.ops, [operand.requires_grad for operand in operands])
    ctx.complete = all(point is None or point in values for point in points)
    at = [None if point is None else values.get(point) for point in points]
    ctx.save_for_backward(x, weight, *at, *_post_operators.needed_operands(ctx.ops, operands))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_results: list[Any]) -> tuple[Any, ...]:
    if not ctx.complete:
        raise Error(
            "the layer was traced without these gradients, so it has not kept what its post-ops need", "unsupported"
        )
    x, weight, *saved = ctx.saved_tensors
    dy, needs = d_results[0], ctx.needs_input_grad
    # Autograd wants a list for each list of tensors, and it takes any empty list for one.
    gradients: list[Any] = [[None] * len(need) if isinstance(need, list) else None for need in needs]
    if dy is None:
        return tuple(gradients)
    operand = len(ctx.shapes)
    for index, op in reversed(list(enumerate(ctx.ops))):
        other = None
        if op[0] in BINARY:
            operand -= 1
            other = saved[len(ctx.ops) + operand]
            if needs[5][operand]:
                full = _post_operators.gradient(dy, saved[index], other, op, of_other=True)
                gradients[5][operand] = full.sum_to_size(ctx.shapes[operand])
        dy = _post_operators.gradient(dy, saved[index], other, op, of_other=False)

    wanted = list(needs[:3])
    results = iter(weighted_backward(dy.to(x.dtype), x, weight, wanted, *ctx.geometry) if any(wanted) else ())
    gradients[:3] = [next(results) if needed else None for needed in wanted]
    return tuple(gradients)


_weighted.register_autograd(_backward, setup_context=_save)
