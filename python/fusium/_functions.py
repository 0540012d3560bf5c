"""Linear layers and convolution, as functions."""

from typing import Any

from fusium import _lazy, _native
from fusium._arrays import is_torch
from fusium._constant import Constant
from fusium._errors import Error
from fusium._hosts import host_of
from fusium._options import Geometry, Padding, PerAxis, Post, geometry, split_post


def linear(x: Any, weight: Any, bias: Any = None, *, post: Post = (), out: Any = None) -> Any:
    """Computes post(x weight^T + bias).

    Args:
        x: (..., K), in any strides.
        weight: (N, K), or a `constant` of that shape.
        bias: (N,).
        post: Up to 32 steps that run before the result is rounded, such as
            [("add", residual), ("leaky_relu", 0.2), "tanh"].
        out: Where to write the result, in its own type and strides. The post-op "accumulate" adds what it held.

    Returns:
        (..., N), of x's kind.
    """
    return _weighted(x, weight, bias, post, None, out)


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    post: Post = (),
    out: Any = None,
) -> Any:
    """Computes a convolution in one to three dimensions, as PyTorch defines it, and then its post-ops.

    Args:
        x: (batch, Cin, ...) or (Cin, ...), with channels first or last in memory.
        weight: (Cout, Cin / groups, ...), or (Cin, Cout / groups, ...) if `transposed`; or a `constant` of that shape.
        bias: (Cout,).
        stride: One integer for all spatial dimensions, or one for each; likewise the next two and `output_padding`.
        padding: May also be [(before, after), ...].
        dilation: The distance between taps.
        groups: Divides both numbers of channels.
        transposed: Computes the gradient of a convolution with respect to its input.
        output_padding: Lengthens a transposed convolution's output at its end.
        post: As for `linear`.
        out: As for `linear`.

    Returns:
        (batch, Cout, ...), of x's kind and laid out like x.
    """
    return _weighted(
        x, weight, bias, post, geometry(stride, padding, dilation, groups, transposed, output_padding), out
    )


def _weighted(x: Any, weight: Any, bias: Any, post: Post, shape: Geometry | None, out: Any) -> Any:
    ops, operands = split_post(post)
    if out is None and "accumulate" in [op[0] for op in ops]:
        raise Error("the post-op 'accumulate' adds to what `out` holds, but there is no `out`")
    if is_torch(x):
        return _lazy.tensors.weighted(x, weight, bias, ops, operands, shape, out)

    host = host_of(x)
    results = _native.weighted(
        host,
        host.lend("x", x),
        weight.native if isinstance(weight, Constant) else host.lend("weight", weight),
        None if bias is None else host.lend("bias", bias),
        ops,
        [host.lend("operand", operand) for operand in operands],
        shape,
        False,
        None if out is None else host.lend("out", out, written=True),
    )
    made = host.finish(results[:1] if out is None else ())
    return made[0] if out is None else out
