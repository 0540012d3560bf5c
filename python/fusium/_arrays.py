"""How the native module makes results of the caller's kind, and how arrays other than PyTorch's reach it."""

from collections.abc import Callable, Container
from typing import Any, Protocol

import numpy as np

from fusium._errors import Error

Shape = tuple[int, ...]
Arrays = dict[str, Any]
"""A call's arrays, or a node's tensors, by name. The first decides the device and the kind of the results."""
Nibbles = dict[str, tuple[int, int]]
"""For each of them whose bytes hold 4-bit elements: their type and the number of columns."""

ELEMENTS = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "boolean": "bool",
    "u8": "uint8",
    "s8": "int8",
    "u4": "uint8",
    "s4": "uint8",
    "s32": "int32",
    "s64": "int64",
}
"""Fusium's types in the order of the C++ enumeration, and the elements of the arrays that hold them."""
DTYPE_CODES = {name: code for code, name in enumerate(ELEMENTS)}


class Host(Protocol):
    """The framework that a call's arrays belong to."""

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: int) -> Any:
        """Returns an array on `like`'s device. `strides` are dense, in elements; `dtype` is one of DTYPE_CODES."""

    def empty_like(self, like: Any, /) -> Any:
        """Is quicker where the result has the type, shape and dense strides of `like`."""

    def threads(self) -> int:
        """Returns the most CPU threads to use, or 0 for OpenMP's limit."""


class NumpyHost:
    """NumPy, which has no bf16."""

    _dtypes = tuple(getattr(np, name, None) for name in ELEMENTS.values())

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: int) -> Any:
        if self._dtypes[dtype] is None:
            raise Error("a result is bf16, which NumPy lacks; expected f16 or f32")
        element = np.dtype(self._dtypes[dtype])
        return np.ndarray(shape, element, strides=[stride * element.itemsize for stride in strides])

    def empty_like(self, like: Any, /) -> Any:
        return np.ndarray(like.shape, like.dtype, strides=like.strides)

    def threads(self) -> int:
        return 0


NUMPY = NumpyHost()


def is_torch(array: Any) -> bool:
    """Says whether this is a PyTorch tensor, without importing PyTorch."""
    return hasattr(array, "__torch_function__")


def dtype_of(name: str, array: Any) -> str:
    """Returns Fusium's name for the type of an array or of a graph's tensor."""
    if not hasattr(array, "dtype") or not hasattr(array, "shape"):
        raise Error(f"'{name}' is a {type(array).__name__}; expected an array")
    element = str(array.dtype).rpartition(".")[2] if is_torch(array) else getattr(array.dtype, "name", str(array.dtype))
    for dtype, held_in in ELEMENTS.items():
        if element in (dtype, held_in):
            return dtype
    return element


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
    if array.dtype.kind not in "fbiu":
        raise Error(f"'{name}' has elements of type {array.dtype}; expected floats, integers or booleans")
    if array.flags.aligned and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return array
    if written:
        raise Error(f"'{name}' is reversed, misaligned or byte-swapped; expected an array that can be written in place")
    return array.astype(array.dtype.newbyteorder("="))


def all_as_numpy(arrays: Arrays, written: Container[str] = ()) -> Arrays:
    """Is `as_numpy` for each."""
    return {name: as_numpy(name, array, written=name in written) for name, array in arrays.items()}


def restorer(model: Any) -> Callable[[Any], Any]:
    """Returns the function that turns a NumPy result into the kind of array that `model` is."""
    if isinstance(model, np.ndarray) or not hasattr(model, "__array_namespace__"):
        return lambda result: result
    from_dlpack: Callable[[Any], Any] = model.__array_namespace__().from_dlpack
    return from_dlpack
