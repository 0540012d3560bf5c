"""Post-ops under autograd. A step whose derivative depends on its input runs on its own, so that the input is kept."""

from typing import Any

import torch
from torch import Tensor

from fusium import _native
from fusium._options import PostOps
from fusium.torch._host import TORCH

_AFFINE = ("add", "sub", "linear")


def fusable(names: list[str]) -> int:
    """Returns how many leading steps can be differentiated from their result alone: affine ones, and then a relu."""
    for index, name in enumerate(names):
        if name not in _AFFINE:
            return index + 1 if name == "relu" else index
    return len(names)


def needs_values(ops: PostOps) -> bool:
    """Says whether the derivative of any of the steps depends on what it is taken at."""
    return any(op[0] not in _AFFINE for op in ops)


@torch.library.custom_op("fusium::post_op", mutates_args=())
def post_op(x: Tensor, other: Tensor | None, name: str, a: float | None, b: float | None) -> Tensor:
    """Runs one step."""
    out = torch.empty_like(x)
    _native.post_op(TORCH, (name, a, b), x, other, None, False, out)
    return out


@torch.library.custom_op("fusium::post_op_backward", mutates_args=())
def _post_op_backward(
    x: Tensor, other: Tensor | None, dy: Tensor, name: str, a: float | None, b: float | None, of_other: bool
) -> Tensor:
    out = torch.empty_like(x)
    _native.post_op(TORCH, (name, a, b), x, other, dy, of_other, out)
    return out


@post_op.register_fake
def _like_x(x: Tensor, *_rest: Any) -> Tensor:
    return torch.empty_like(x)


_post_op_backward.register_fake(_like_x)


def gradient(
    dy: Tensor, x: Tensor, other: Tensor | None, op: tuple[str, float | None, float | None], of_other: bool
) -> Tensor:
    """Returns the gradient of a step's input, or that of its operand before it is summed to the operand's shape."""
    if op[0] == "add" and (not of_other or op[1] in (None, 1)):
        return dy
    result: Tensor = _post_op_backward(x, other, dy, *op, of_other)
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, other, *op = inputs
    ctx.op, ctx.shape = tuple(op), None if other is None else other.shape
    if needs_values([ctx.op]):
        ctx.save_for_backward(x, other)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, other = ctx.saved_tensors or (dy, None if ctx.shape is None else dy)
    dx = gradient(dy, x, other, ctx.op, of_other=False) if ctx.needs_input_grad[0] else None
    dother = gradient(dy, x, other, ctx.op, of_other=True).sum_to_size(ctx.shape) if ctx.needs_input_grad[1] else None
    return dx, dother, None, None, None


post_op.register_autograd(_backward, setup_context=_save)
