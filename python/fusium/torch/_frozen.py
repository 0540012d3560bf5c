"""Weights that the drop-in may pack once."""

import logging
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusium._constant import Constant

Model = TypeVar("Model", bound=torch.nn.Module)


class FrozenWeight:
    """Holds a weight's memory, so that nothing else can take its address, and a constant for each view of it."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.detach()
        self._parameters: list[weakref.ref[Tensor]] = []
        """Several, if they are tied through `.data`. Each then counts its own changes."""
        self._version: list[int | None] = []
        self._constants: dict[Any, Constant] = {}
        self._captured: list[Constant] = []
        """A CUDA graph may read these, even after the weight has changed."""

    def add(self, parameter: Tensor) -> None:
        """Follows a parameter that starts where the weight does, and packs anew."""
        others = [p for p in self.parameters_at(parameter.data_ptr()) if p is not parameter]
        self._parameters = list(map(weakref.ref, (parameter, *others)))
        self._constants = {}

    def parameters_at(self, address: int) -> list[Tensor]:
        """Returns those that have not moved. `share_memory` even gives up the address, for any tensor to take."""
        return [p for reference in self._parameters if (p := reference()) is not None and p.data_ptr() == address]

    def as_seen_by(self, view: Tensor) -> Any:
        """Returns what the native module takes for a tensor that starts where the weight did."""
        version = [None if p.requires_grad else p._version for p in self.parameters_at(view.data_ptr())]
        if not version or None in version:  # It has moved, or is trained again.
            self._constants = {}
            return view
        if self._version != version:
            self._version, self._constants = version, {}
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


def _release(address: int) -> None:
    frozen = FROZEN.get(address)
    if frozen is not None and not frozen.parameters_at(address):
        FROZEN.pop(address, None)


def freeze(model: Model) -> Model:
    """Promises that the model's weights stay as they are, so that the drop-in packs each of them once.

    Call it after the model has its device and type. Its parameters stop requiring gradients. A change that PyTorch
    counts, such as `load_state_dict`, packs a weight again, but one through `.data` is not noticed.

    Returns:
        The same model.
    """
    for address in list(FROZEN):
        _release(address)
    uncounted = 0
    for weight in model.requires_grad_(False).parameters():
        dense = type(weight) is torch.nn.Parameter and weight.layout == torch.strided and not weight.is_meta
        if not dense or weight.dim() < 2 or weight.numel() == 0:
            continue
        if weight.is_inference():
            uncounted += 1
            continue
        FROZEN.setdefault(weight.data_ptr(), FrozenWeight(weight)).add(weight)
        weakref.finalize(weight, _release, weight.data_ptr()).atexit = False
    if uncounted:
        logging.getLogger("fusium").warning(
            "%d weight(s) are not frozen: they were made under inference_mode, where PyTorch counts no changes. "
            "Make and move the model outside it.",
            uncounted,
        )
    return model
