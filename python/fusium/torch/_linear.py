"""Serves aten::linear, and addmm, by which GPT-2 and PyTorch's own transformer layers write it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusium._errors import Error
from fusium._native import Layout
from fusium._options import PostOps
from fusium.torch._attention_gradients import is_plain_gradient
from fusium.torch._host import unseen_by_dynamo
from fusium.torch._layers import BIAS, WEIGHT, X, run_gradient, run_layer, stand_in
from fusium.torch._routes import DENSE, NESTED, Route
from fusium.torch._tensors import wants_gradient


def _serve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None and weight.dim() == 1:
        return run_layer(x, weight[None], None, [], []).squeeze_(-1)
    return run_layer(x, weight, bias, [], [])


class _Linear(torch.autograd.Function):
    """PyTorch's own derivative of linear keeps both operands, and could not run once the drop-in is disabled."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(x if needs[WEIGHT] else None, weight if needs[X] else None)
        ctx.shapes = x.shape, weight.shape
        return run_layer(x, weight, bias, [], [])

    @staticmethod
    @unseen_by_dynamo
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if torch.is_grad_enabled() or forward_ad._current_level >= 0 or not is_plain_gradient(dy):
            dy = dy.to_dense() if dy.is_sparse else dy
            rows = dy.reshape(ctx.shapes[X][:-1].numel(), dy.shape[-1])
            return (
                dy @ weight if needs[X] else None,
                rows.T @ x.reshape(len(rows), x.shape[-1]) if needs[WEIGHT] else None,
                rows.sum(0) if needs[BIAS] else None,
            )
        x = stand_in(dy, *ctx.shapes[X]) if x is None else x
        weight = stand_in(dy, *ctx.shapes[WEIGHT]) if weight is None else weight
        return (
            run_gradient(X, dy, x, weight, out=Layout.channels_first) if needs[X] else None,
            run_gradient(WEIGHT, dy, x, weight) if needs[WEIGHT] else None,
            run_gradient(BIAS, dy, x, weight) if needs[BIAS] else None,
        )


_apply: Any = super(torch.autograd.Function, _Linear).apply
"""Skips what Function.apply does for torch.func, which takes as long as a small layer."""


def _follow(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not wants_gradient(x, weight, x if bias is None else bias):
        return _serve(x, weight, bias)
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise Error("linear: it needs a gradient under forward-mode AD or a torch.func transform", "unsupported")
    single = bias is None and weight.dim() == 1
    result: Tensor = _apply(x, weight[None] if single else weight, bias)
    return result.squeeze(-1) if single else result


def _is_layer(added: Tensor, x: Tensor, matrix: Tensor, beta: Any, alpha: Any) -> bool:
    return beta == alpha == 1 and x.dim() == matrix.dim() == 2 and added.shape == matrix.shape[1:]


def _addmm(added: Tensor, x: Tensor, matrix: Tensor, beta: Any, alpha: Any, activation: PostOps) -> Tensor:
    if _is_layer(added, x, matrix, beta, alpha):
        return run_layer(x, matrix.t(), added, activation, [])
    if not x.dim() == matrix.dim() == 2 or added.dtype != x.dtype or isinstance(alpha * beta, complex):
        raise Error("addmm: expected two matrices and a summand of one real type")
    if beta == 0 or alpha == 0:
        raise Error("addmm: alpha or beta is zero, so it is only a product or a scaling", "unsupported")
    return run_layer(x, matrix.t(), None, [("linear", alpha, 0), ("add", beta, None), *activation], [added])


def _serve_addmm(added: Tensor, x: Tensor, matrix: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _addmm(added, x, matrix, beta, alpha, [])


def _follow_addmm(added: Tensor, x: Tensor, matrix: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if not _is_layer(added, x, matrix, beta, alpha):
        raise Error("addmm: PyTorch has its derivative", "unsupported")
    return _follow(x, matrix.t(), added)


def _serve_activated(
    added: Tensor, x: Tensor, matrix: Tensor, *, beta: Any = 1, alpha: Any = 1, use_gelu: bool = False
) -> Tensor:
    return _addmm(added, x, matrix, beta, alpha, [("gelu" if use_gelu else "relu", None, None)])


ROUTES = (
    Route(torch.ops.aten.linear.default, _serve, _follow, stock=DENSE + NESTED),
    Route(torch.ops.aten.addmm.default, _serve_addmm, _follow_addmm),
    Route(torch.ops.aten._addmm_activation.default, _serve_activated),
)
