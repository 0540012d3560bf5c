"""Turns options as users write them into what the native module takes."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from fusium._errors import Error
from fusium._native import BINARY_OPS

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | tuple[int, int]]
Post = Iterable[str | Sequence[Any]]

PostOps = list[tuple[str, float | None, float | None]]
"""Each post-op's name and its two parameters."""
Geometry = tuple[list[int], list[int], list[int], list[int], list[int], int, bool]
"""Stride, padding before and after, dilation, output padding, groups, and whether the convolution is transposed."""

BINARY = frozenset(BINARY_OPS)


def split_post(post: Post) -> tuple[PostOps, list[Any]]:
    """Returns the post-ops, and the operands of the binary ones."""
    ops: PostOps = []
    operands = []
    for item in [post] if isinstance(post, str) else post:
        if isinstance(item, str) and item not in BINARY:
            ops.append((item, None, None))
            continue
        if not isinstance(item, (tuple, list)) or not item or not isinstance(item[0], str):
            raise Error(f"a post-op is {item!r:.60}; expected a name, (name, parameter...) or (name, operand, alpha)")
        name, *rest = item
        if name in BINARY:
            if not rest:
                raise Error(f"post-op {name!r} has no operand; expected ({name!r}, operand)")
            operands.append(rest[0])
            rest = rest[1:]
        if len(rest) > 2 or not all(isinstance(value, (float, int, Real)) for value in rest):
            raise Error(f"the parameters of post-op {name!r} are {rest!r:.60}; expected at most two numbers")
        ops.append((name, float(rest[0]) if rest else None, float(rest[1]) if len(rest) > 1 else None))
    return ops, operands


def _integers(name: str, values: Any) -> list[int]:
    if isinstance(values, int):
        return [values]
    try:
        return [operator.index(value) for value in (values if isinstance(values, Iterable) else [values])]
    except TypeError:
        raise Error(f"{name} is {values!r}; expected an integer, or one for each spatial dimension") from None


def geometry(
    stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int, transposed: bool, output_padding: PerAxis
) -> Geometry:
    """Gathers a convolution's options. The native module checks their values."""
    if isinstance(padding, (tuple, list)) and any(isinstance(side, (tuple, list)) for side in padding):
        sides = [_integers("padding", side) for side in padding]
        if any(len(side) not in (1, 2) for side in sides):
            raise Error(f"padding is {padding!r}; expected an integer or (before, after) for each spatial dimension")
        before, after = [side[0] for side in sides], [side[-1] for side in sides]
    else:
        before = after = _integers("padding", padding)
    extra = _integers("output_padding", output_padding)
    if not isinstance(groups, int) and not hasattr(groups, "__index__"):
        raise Error(f"groups is {groups!r}; expected an integer")
    return _integers("stride", stride), before, after, _integers("dilation", dilation), extra, groups, bool(transposed)
