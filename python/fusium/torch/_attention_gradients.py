"""Attention under autograd: a function for plain tensors, and the same formula for the operator that is traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusium import _native
from fusium._arrays import Arrays
from fusium._attention import Settings
from fusium._errors import Error
from fusium.torch import _attention_operators
from fusium.torch._attention_operators import flattened, restored
from fusium.torch._host import TORCH, unseen_by_dynamo

DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks")
Formula = Callable[[Arrays, Settings], Tensor]
"""The same attention in PyTorch's own operators."""


def run_gradients(arrays: Arrays, settings: Settings, wanted: list[str]) -> list[Tensor]:
    """Returns them in their inputs' shapes and types. `arrays` has the forward pass's results and their gradients."""
    inputs = [arrays[name] for name in wanted]
    o = arrays["o"]
    if "mask" in wanted and o.dim() > 4:  # One call sums over only one batch dimension.
        mask = arrays["mask"]
        arrays = arrays | {"mask": mask.expand(*o.shape[:-3], *(1, 1, 1, *mask.shape)[-3:])}
    results = _native.sdpa_backward(TORCH, arrays, settings, wanted, torch.are_deterministic_algorithms_enabled())
    return [
        result if result.shape == x.shape and result.dtype == x.dtype else result.sum_to_size(x.shape).to(x.dtype)
        for result, x in zip(results[:-1], inputs, strict=True)
    ]


@torch.library.custom_op("fusium::sdpa_backward", mutates_args=())
def _sdpa_backward(
    names: str,
    tensors: list[Tensor],
    wanted: str,
    causal: int,
    scale: float | None,
    invert_scale: bool,
    left: int | None,
    right: int | None,
    softcap: float | None,
    dropout: float,
) -> list[Tensor]:
    """Lays each gradient out as `empty_like` does its input."""
    arrays = restored(names, tensors, [])[0]
    results = run_gradients(arrays, (causal, scale, invert_scale, left, right, softcap, dropout), wanted.split())
    models = [torch.empty_like(arrays[name], device="meta") for name in wanted.split()]
    return [
        result if result.stride() == model.stride() else torch.empty_like(model, device=result.device).copy_(result)
        for result, model in zip(results, models, strict=True)
    ]


@_sdpa_backward.register_fake
def _(names: str, tensors: list[Tensor], wanted: str, *rest: Any) -> list[Tensor]:
    arrays = restored(names, tensors, [])[0]
    return [torch.empty_like(arrays[name]) for name in wanted.split()]


def _refuse_second_derivative(*_: Any) -> None:
    raise Error("fusium.sdpa has no second derivative", "unsupported")


_sdpa_backward.register_autograd(_refuse_second_derivative)


def _traced_gradients(arrays: Arrays, settings: Settings, wanted: list[str]) -> list[Tensor]:
    results: list[Tensor] = _sdpa_backward(*flattened(arrays, {})[:2], " ".join(wanted), *settings)
    return results


def _save(ctx: Any, names: list[str], tensors: Sequence[Tensor], settings: Settings, results: Sequence[Tensor]) -> None:
    ctx.names, ctx.settings = names, settings
    ctx.save_for_backward(*tensors, *results)
    ctx.mark_non_differentiable(*results[2:])
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any,
    needs: Sequence[bool],
    upstream: Sequence[Tensor | None],
    compute: Callable[[Arrays, Settings, list[str]], Sequence[Tensor]],
) -> list[Tensor | None]:
    """Returns a gradient or None for each of the forward pass's tensors."""
    arrays = dict(zip([*ctx.names, "o", "lse", "lse_rest"], ctx.saved_tensors, strict=False))
    if "lse" not in arrays:
        raise Error("sdpa was traced without gradients; trace it on tensors that require them", "unsupported")
    d_o, d_lse = upstream[:2]
    dtype, o = arrays["q"].dtype, arrays["o"]
    arrays["d_o"] = o.new_zeros((), dtype=dtype).expand(o.shape) if d_o is None else d_o.to(dtype)
    if o.dtype not in (dtype, torch.float32):
        arrays["o"] = o.float()
    if d_lse is not None:
        arrays["d_lse"] = d_lse
    wanted = [name for name, needed in zip(ctx.names, needs, strict=True) if needed]
    gradients = dict(zip(wanted, compute(arrays, ctx.settings, wanted), strict=True))
    return [gradients.get(name) for name in ctx.names]


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save(ctx, inputs[0].split(), inputs[1], inputs[3:10], output)


def _backward_traced(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    gradients = _backward(ctx, ctx.needs_input_grad[1], upstream, _traced_gradients)
    return None, gradients, [], *[None] * (len(ctx.needs_input_grad) - 3)


_attention_operators.sdpa.register_autograd(_backward_traced, setup_context=_save_traced)


def is_plain_gradient(gradient: Tensor | None) -> bool:
    """Says whether what a backward pass was given is just strided memory."""
    functorch = torch._C._functorch
    return gradient is None or not (
        type(gradient) is not Tensor
        or gradient.is_sparse
        or gradient.is_neg()
        or gradient._is_zerotensor()
        or functorch.is_legacy_batchedtensor(gradient)
        or functorch.is_functorch_wrapped_tensor(gradient)
    )


def _through(formula: Formula, arrays: Arrays, settings: Settings, wanted: list[str]) -> Sequence[Tensor]:
    """Has PyTorch differentiate the formula."""
    followed = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart the gradients of one tensor that is several of the inputs.
        views = {name: arrays[name].view_as(arrays[name]) for name in wanted}
        o = formula(arrays | views, settings)
    return torch.autograd.grad(o, list(views.values()), arrays["d_o"], create_graph=followed)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, names: list[str], settings: Settings, formula: Formula | None, *tensors: Tensor) -> Any:
        results = _native.sdpa(TORCH, dict(zip(names, tensors, strict=True)), {}, settings, 3, None)
        _save(ctx, names, tensors, settings, results[:3])
        ctx.formula = formula
        return tuple(results)

    @staticmethod
    @unseen_by_dynamo
    def backward(ctx: Any, *upstream: Any) -> Any:
        compute: Any = run_gradients
        if torch.is_grad_enabled() or forward_ad._current_level >= 0 or not all(map(is_plain_gradient, upstream[:2])):
            compute = _traced_gradients if ctx.formula is None else functools.partial(_through, ctx.formula)
        return None, None, None, *_backward(ctx, ctx.needs_input_grad[3:], upstream, compute)


def attend(arrays: Arrays, settings: Settings, formula: Formula | None = None) -> tuple[Tensor, Tensor, str]:
    """Returns the output and the LSE, which autograd follows, and the engine's name.

    Args:
        arrays: Plain tensors.
        settings: The other options.
        formula: Stands in where the backward pass is itself differentiated or batched.
    """
    if torch._C._are_functorch_transforms_active():
        raise Error("sdpa: it needs a gradient under a torch.func transform", "unsupported")
    apply: Any = _Attention.apply
    o, lse, _, engine = apply(list(arrays), settings, formula, *arrays.values())
    return o, lse, engine
