"""Serves aten::convolution and its backward pass, from which PyTorch builds every other derivative."""

from typing import Any

import torch
from torch import Tensor

from fusium._errors import Error
from fusium._native import Layout
from fusium._options import Geometry
from fusium.torch._layers import BIAS, WEIGHT, X, run_gradient, run_layer
from fusium.torch._routes import Route

_MAX_LAYOUTS = 4096
_layouts: dict[Any, Layout] = {}


def stock_layout(x: Tensor, weight: Tensor, geometry: Geometry) -> Layout:
    """Returns the layout of the results that PyTorch would give. Refuses the shapes that it would."""
    stride, padding, _, dilation, extra, groups, transposed = geometry
    operands = x.shape, x.stride(), weight.shape, weight.stride(), x.dtype, x.is_cuda
    libraries = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    key = operands, libraries, groups, transposed, *stride, *padding, *dilation, *extra
    if key not in _layouts:
        options = stride, padding, dilation, transposed, extra, groups
        try:
            backend = torch._C._select_conv_backend(x, weight, None, *options)
        except RuntimeError as error:
            raise Error(f"conv: {error}") from None
        if x.shape[1] == 0:
            raise Error("conv: its input has no channels", "unsupported")
        form = torch.contiguous_format
        if x.dim() > 3:
            form = torch._C._conv_determine_backend_memory_format(x, weight, backend)
        if len(_layouts) >= _MAX_LAYOUTS:
            _layouts.clear()
        _layouts[key] = Layout.channels_first if form == torch.contiguous_format else Layout.channels_last
    return _layouts[key]


def geometry_of(
    stride: list[int], padding: list[int], dilation: list[int], transposed: bool, extra: list[int], groups: int
) -> Geometry:
    """Takes aten::convolution's options."""
    return stride, padding, padding, dilation, extra, groups, transposed


def _serve(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if torch._C._is_tracing():
        raise Error("conv: torch.jit.trace records only PyTorch's own convolution", "unsupported")
    geometry = geometry_of(*options)
    return run_layer(x, weight, bias, [], [], geometry, stock_layout(x, weight, geometry))


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    geometry, wanted = geometry_of(*options[:-1]), options[-1]
    layout = stock_layout(x, weight, geometry)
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
