"""`_lazy.tensors` is the module for PyTorch's tensors. It is imported when first used, since PyTorch is optional."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusium.torch import _tensors

    tensors = _tensors


def __getattr__(name: str) -> Any:
    if name != "tensors":
        raise AttributeError(name)
    return globals().setdefault(name, importlib.import_module("fusium.torch._tensors"))
