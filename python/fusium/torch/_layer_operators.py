"""The operators that compiled code calls. They need no autograd, and take their options as JSON, which is quickest."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from fusium._native import Layout
from fusium.torch._direct_calls import call_directly
from fusium.torch._layers import WEIGHT, gradient_result, run_gradient, run_layer, stand_in
from fusium.torch._operators import _weighted_result

_parse = functools.cache(json.loads)


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, operands: list[Tensor], options: str) -> Tensor:
    """The options are the post-ops, the geometry, and whether the result has its channels last."""
    ops, geometry, last = _parse(options)
    return run_layer(x, weight, bias, ops, operands, geometry, Layout.channels_last if last else Layout.channels_first)


def _layer_result(x: Tensor, weight: Tensor, bias: Tensor | None, operands: list[Tensor], options: str) -> Tensor:
    _, geometry, last = _parse(options)
    shape = _weighted_result(x, weight, geometry, x.dtype).shape
    return x.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1) if last else x.new_empty(shape)


def _conv_gradient_result(dy: Tensor, x: Tensor, weight: Tensor, which: int, geometry: str) -> Tensor:
    return gradient_result(which, dy, x, weight)


def _conv_gradient(dy: Tensor, x: Tensor, weight: Tensor, which: int, geometry: str) -> Tensor:
    return run_gradient(which, dy, x, weight, _parse(geometry), gradient_result(which, dy, x, weight))


def _weight_gradient(dy_transposed: Tensor, x: Tensor) -> Tensor:
    return run_gradient(WEIGHT, dy_transposed.t(), x, stand_in(x, dy_transposed.shape[0], x.shape[1]))


def _weight_gradient_result(dy_transposed: Tensor, x: Tensor) -> Tensor:
    return x.new_empty((dy_transposed.shape[0], x.shape[1]))


def _define(name: str, parameters: str, kernel: Any, result: Any) -> Any:
    torch.library.define(f"fusium::{name}", f"({parameters}) -> Tensor", tags=[torch.Tag.flexible_layout])
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fusium::{name}", result)
    operator = getattr(torch.ops.fusium, name).default
    call_directly(operator, kernel)
    return operator


_LIBRARY = torch.library.Library("fusium", "IMPL")
LAYER = _define("layer", "Tensor x, Tensor weight, Tensor? bias, Tensor[] operands, str options", _layer, _layer_result)
CONV_GRADIENT = _define(
    "conv_gradient",
    "Tensor dy, Tensor x, Tensor weight, int which, str geometry",
    _conv_gradient,
    _conv_gradient_result,
)
WEIGHT_GRADIENT = _define(
    "weight_gradient", "Tensor dy_transposed, Tensor x", _weight_gradient, _weight_gradient_result
)
