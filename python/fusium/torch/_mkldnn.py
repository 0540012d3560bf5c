"""Serves the fused operators that PyTorch has for oneDNN, on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusium._constant import Constant
from fusium._errors import Error
from fusium._native import Layout
from fusium._options import Geometry, PostOps
from fusium.torch._convolution import geometry_of, stock_layout
from fusium.torch._layers import run_layer
from fusium.torch._routes import MisuseError, Route

_SCALARS = dict.fromkeys(("none", "relu", "sigmoid", "tanh", "swish", "hardswish", "hardsigmoid", "gelu"), 0)
_SCALARS |= {"leaky_relu": 1, "hardtanh": 2}
_BINARY = ("add", "sub", "mul", "div")
_GELU = {"none": "gelu", "tanh": "gelu_tanh"}
_unpacked: Any = WeakIdKeyDictionary()


def _check(what: str, name: str | None, known: Any) -> None:
    if name not in known:
        raise MisuseError(f"there is no {what} {name!r}; expected one of {', '.join(known)}")


def _unary(attribute: str, scalars: list[Any], algorithm: str | None) -> PostOps:
    _check("unary attribute", attribute, _SCALARS)
    count = _SCALARS[attribute]
    if count and (len(scalars) != count or None in scalars):
        raise MisuseError(f"the scalars of {attribute} are {scalars}; expected {count} number(s)")
    if attribute == "gelu":
        _check("algorithm of gelu", algorithm, _GELU)
        attribute = _GELU[str(algorithm)]
    a, b, *_ = *scalars[:count], None, None
    return [] if attribute == "none" else [(attribute, a, b)]


def _binary(attribute: str, alpha: Any = None, unary: str | None = None, *rest: Any) -> PostOps:
    _check("binary attribute", attribute, _BINARY)
    return [(attribute, alpha, None), *([] if unary is None else _unary(unary, *rest))]


def _readable(weight: Tensor) -> Any:
    """Returns the weight or, if oneDNN has packed it, a constant that lives as long as it does."""
    if not weight.is_mkldnn:
        return weight
    version = None if weight.is_inference() else weight._version
    if weight not in _unpacked or _unpacked[weight][0] != version:
        _unpacked[weight] = version, Constant(weight.to_dense().detach())
    return _unpacked[weight][1].native


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *unary: Any) -> Tensor:
    return run_layer(x.to_dense(), _readable(weight), _dense(bias), _unary(*unary), [])


def _linear_binary(x: Tensor, other: Tensor, weight: Tensor, bias: Tensor | None, attribute: str) -> Tensor:
    return run_layer(x.to_dense(), _readable(weight), _dense(bias), _binary(attribute), [other.to_dense()])


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.to_dense()


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ops: PostOps,
    operands: list[Tensor],
    geometry: Geometry,
    out: Tensor | None = None,
) -> Tensor:
    x = x.to_dense()
    packed_layout = Layout.channels_last if x.dim() > 3 else Layout.channels_first
    layout = packed_layout if weight.is_mkldnn else stock_layout()
    operands = [operand.to_dense() for operand in operands]
    return run_layer(x, _readable(weight), _dense(bias), ops, operands, geometry, layout if out is None else out)


def _geometry(padding: list[int], stride: list[int], dilation: list[int], groups: int) -> Geometry:
    return geometry_of(stride, padding, dilation, False, [0], groups)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return _convolve(x, weight, bias, _unary(*options[4:]), [], _geometry(*options[:4]))


def _conv_binary(x: Tensor, other: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return _convolve(x, weight, bias, _binary(*options[4:]), [other], _geometry(*options[:4]))


def _conv_binary_in_place(other: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    (name, alpha, _), *unary = _binary(*options[4:])
    if name != "add":
        return other.copy_(_conv_binary(x, other, weight, bias, *options))
    _convolve(x, weight, bias, [("accumulate", alpha, None), *unary], [], _geometry(*options[:4]), other)
    torch.autograd.graph.increment_version(other)
    return other


def _conv_transposed(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if weight.is_mkldnn:  # What to_dense makes of it is not always the weight.
        raise Error("conv: only oneDNN can read a transposed weight that it has packed", "unsupported")
    padding, extra, stride, dilation, groups, *unary = options
    return _convolve(x, weight, bias, _unary(*unary), [], geometry_of(stride, padding, dilation, True, extra, groups))


def _routes(*served: tuple[str, str, Callable[..., Tensor]]) -> list[Route]:
    if not torch.backends.mkldnn.is_available():
        return []
    return [
        Route(getattr(getattr(torch.ops.mkldnn, name), overload), serve, stock=("CPU", "MkldnnCPU"))
        for name, overload, serve in served
    ]


LINEAR_ROUTES = _routes(("_linear_pointwise", "default", _linear), ("_linear_pointwise", "binary", _linear_binary))
CONV_ROUTES = _routes(
    ("_convolution_pointwise", "default", _conv),
    ("_convolution_pointwise", "binary", _conv_binary),
    ("_convolution_pointwise_", "binary", _conv_binary_in_place),
    ("_convolution_transpose_pointwise", "default", _conv_transposed),
)
