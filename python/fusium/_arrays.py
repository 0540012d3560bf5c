"""Arrays and their types, and what the native module needs of the library that they belong to."""

from typing import Any, Protocol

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

    def threads(self) -> int:
        """Returns the most CPU threads to use, or 0 for OpenMP's limit."""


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
