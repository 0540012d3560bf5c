"""How the native module makes results of the caller's kind, and how arrays other than PyTorch's reach it."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from fusium._errors import Error

Shape = tuple[int, ...]


class Host(Protocol):
    """The framework that a call's arrays belong to."""

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: int) -> Any:
        """Returns an array on `like`'s device. `strides` are dense, in elements; `dtype` counts f16, bf16, f32, f64."""

    def threads(self) -> int:
        """Returns the most CPU threads to use, or 0 for OpenMP's limit."""


class NumpyHost:
    """NumPy, which has no bf16."""

    _dtypes = (np.float16, None, np.float32, np.float64)

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: int) -> Any:
        element = np.dtype(self._dtypes[dtype])
        return np.ndarray(shape, element, strides=[stride * element.itemsize for stride in strides])

    def threads(self) -> int:
        return 0


NUMPY = NumpyHost()


def is_torch(array: Any) -> bool:
    """Says whether this is a PyTorch tensor, without importing PyTorch."""
    return hasattr(array, "__torch_function__")


def as_numpy(name: str, array: Any, *, written: bool = False) -> Any:
    """Returns a view of a DLPack array on the CPU. An input that no kernel can read where it lies is copied."""
    if not isinstance(array, np.ndarray):
        if not hasattr(array, "__dlpack__"):
            raise Error(f"'{name}' is a {type(array).__name__}; expected an array")
        try:
            array = np.from_dlpack(array)
        except (BufferError, RuntimeError) as error:
            message = f"'{name}' must be a PyTorch tensor, or an array that NumPy can view: {error}"
            raise Error(message, "unsupported") from error
    if array.dtype.kind != "f":
        raise Error(f"'{name}' has elements of type {array.dtype}; expected float16, float32 or float64")
    if array.flags.aligned and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return array
    if written:
        raise Error(f"'{name}' is reversed, misaligned or byte-swapped; expected an array that can be written in place")
    return array.astype(array.dtype.newbyteorder("="))


def restorer(model: Any) -> Callable[[Any], Any]:
    """Returns the function that turns a NumPy result into the kind of array that `model` is."""
    if isinstance(model, np.ndarray) or not hasattr(model, "__array_namespace__"):
        return lambda result: result
    from_dlpack: Callable[[Any], Any] = model.__array_namespace__().from_dlpack
    return from_dlpack
