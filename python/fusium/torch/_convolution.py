"""Serves aten::convolution and its backward pass, from which PyTorch builds every other derivative."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusium._errors import Error
from fusium._native import Layout
from fusium._options import Geometry
from fusium.torch._layers import BIAS, WEIGHT, LayoutRule, X, run_gradient, run_layer
from fusium.torch._routes import Route


def _stock_layout(x: Tensor, weight: Tensor, geometry: Geometry) -> Layout:
    stride, padding, _, dilation, extra, groups, transposed = geometry
    try:
        backend = torch._C._select_conv_backend(x, weight, None, stride, padding, dilation, transposed, extra, groups)
    except RuntimeError as error:
        raise Error(f"conv: {error}") from None
    if x.shape[1] == 0:
        raise Error("conv: its input has no channels", "unsupported")
    last = x.dim() > 3 and torch._C._conv_determine_backend_memory_format(x, weight, backend) != torch.contiguous_format
    return Layout.channels_last if last else Layout.channels_first


@functools.cache
def _rule_under(*_libraries: bool) -> LayoutRule:
    """A plan keeps a rule's answer, so each choice of PyTorch's libraries has a rule of its own."""
    return lambda *operands: _stock_layout(*operands)  # noqa: PLW0108


def stock_layout() -> LayoutRule:
    """Returns the rule that lays results out as PyTorch would, and refuses the shapes that it would."""
    return _rule_under(torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled())


def geometry_of(
    stride: list[int], padding: list[int], dilation: list[int], transposed: bool, extra: list[int], groups: int
) -> Geometry:
    """Takes aten::convolution's options."""
    return stride, padding, padding, dilation, extra, groups, transposed


def _serve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: int,
) -> Tensor:
    if torch._C._is_tracing():
        raise Error("conv: torch.jit.trace records only PyTorch's own convolution", "unsupported")
    geometry = geometry_of(stride, padding, dilation, transposed, extra, groups)
    return run_layer(x, weight, bias, [], [], geometry, stock_layout())


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    geometry, wanted = geometry_of(*options[:-1]), options[-1]
    layout = stock_layout()
    return tuple(
        run_gradient(which, dy, x, weight, geometry, layout) if wanted[which] else None for which in (X, WEIGHT, BIAS)
    )


def _serve_backward(dy: Tensor, x: Tensor, weight: Tensor, _bias_shape: Any, *options: Any) -> Any:
    return _gradients(dy, x, weight, *options)


ROUTES = (
    Route(torch.ops.aten.convolution.default, _serve),
    Route(torch.ops.aten.convolution_backward.default, _serve_backward),
    Route(torch.ops.aten.convolution_overrideable.default, _serve, stock=()),
    Route(torch.ops.aten.convolution_backward_overrideable.default, _gradients, stock=()),
)
