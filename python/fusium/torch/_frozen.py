"""Weights that the drop-in may pack once."""

import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusium._constant import Constant

Model = TypeVar("Model", bound=torch.nn.Module)


class FrozenWeight:
    """Holds a weight's memory, so that nothing else can take its address, and a constant for each view of it."""

    def __init__(self, weight: Tensor) -> None:
        self._parameter, self._weight = weakref.ref(weight), weight.detach()
        self._versioned = not weight.is_inference()
        self._version = 0
        self._constants: dict[Any, Constant] = {}
        self._captured: list[Constant] = []
        """A CUDA graph may read these, even after the weight has changed."""

    def as_seen_by(self, view: Tensor) -> Any:
        """Returns what the native module takes for a tensor that starts where the weight does."""
        if getattr(self._parameter(), "requires_grad", False):  # It is trained again.
            self._constants = {}
            return view
        if self._versioned and self._version != self._weight._version:
            self._version, self._constants = self._weight._version, {}
        key = view.shape, view.stride(), view.dtype
        if key not in self._constants:
            if _span(view) > _span(self._weight):
                return view
            self._constants[key] = Constant(view.detach())
        constant = self._constants[key]
        if view.is_cuda and torch.cuda.is_current_stream_capturing() and constant not in self._captured:
            self._captured.append(constant)
        return constant.native


def _span(tensor: Tensor) -> int:
    last: int = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


FROZEN: dict[int, FrozenWeight] = {}
"""By address, since compiled code and transposes do not pass the parameter itself."""


def freeze(model: Model) -> Model:
    """Promises that the model's weights stay as they are, so that the drop-in packs each of them once.

    Call it after the model has its device and type. Its parameters stop requiring gradients. A change that PyTorch
    counts, such as `load_state_dict`, packs a weight again, but one through `.data` is not noticed.

    Returns:
        The same model.
    """
    for weight in model.requires_grad_(False).parameters():
        dense = type(weight) is torch.nn.Parameter and weight.layout == torch.strided and not weight.is_meta
        if dense and weight.dim() > 1 and weight.numel() > 0:
            FROZEN[weight.data_ptr()] = FrozenWeight(weight)
            weakref.finalize(weight, FROZEN.pop, weight.data_ptr(), None)
    return model
