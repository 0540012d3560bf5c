"""The derivatives of a chain of post-ops, and the values that the forward kernel keeps for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusium import _native
from fusium._options import BINARY, PostOps
from fusium.torch._host import TORCH

_AFFINE = ("add", "sub", "linear")


def points(ops: PostOps, trained: Sequence[bool]) -> list[int | None]:
    """Says where each step's derivative is taken: at the input of step i, at the result for len(ops), or anywhere.

    `trained` says of each operand whether it needs a gradient.
    """
    found: list[int | None] = []
    remaining = list(trained)
    for index, (name, _, _) in reversed(list(enumerate(ops))):
        operand_is_trained = name in BINARY and remaining.pop()
        if name in _AFFINE or (name in ("mul", "div") and not operand_is_trained):
            found.append(None)
        else:
            # A relu's result is as good as its input, and may be there already.
            found.append(index + 1 if name == "relu" and index + 1 in (len(ops), *found) else index)
    return found[::-1]


def kept(ops: PostOps, trained: Sequence[bool]) -> list[int]:
    """Returns the indices of the steps whose inputs the backward pass needs."""
    needed = points(ops, trained)
    return [index for index in range(len(ops)) if index in needed]


def needed_operands(ops: PostOps, operands: Sequence[Tensor]) -> list[Tensor | None]:
    """Returns the operands, but None for those on which no derivative depends."""
    names = [op[0] for op in ops if op[0] in BINARY]
    return [None if name in _AFFINE else operand for name, operand in zip(names, operands, strict=True)]


@torch.library.custom_op("fusium::post_op_backward", mutates_args=())
def _post_op_backward(
    x: Tensor, other: Tensor | None, dy: Tensor, name: str, a: float | None, b: float | None, of_other: bool
) -> Tensor:
    out = torch.empty_like(x)
    _native.post_op_gradient(TORCH, (name, a, b), x, other, dy, of_other, out)
    return out


@_post_op_backward.register_fake
def _(x: Tensor, *_rest: Any) -> Tensor:
    return torch.empty_like(x)


def gradient(
    dy: Tensor, x: Tensor | None, other: Tensor | None, op: tuple[str, float | None, float | None], of_other: bool
) -> Tensor:
    """Returns the gradient of a step's input, or that of its operand before it is summed to the operand's shape.

    x and `other` are None if the derivative does not depend on them.
    """
    if op[0] == "add" and (not of_other or op[1] in (None, 1)):
        return dy
    if other is None and op[0] in BINARY:
        other = dy
    result: Tensor = _post_op_backward(dy if x is None else x, other, dy, *op, of_other)
    return result
