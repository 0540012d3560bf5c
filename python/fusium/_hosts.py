"""How arrays other than PyTorch's reach the native module, and how results of their kind are made."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusium import _native
from fusium._arrays import DTYPE_CODES, ELEMENTS, Arrays, Shape
from fusium._errors import Error

_ELEMENTS = tuple(ELEMENTS.values())


class ArrayHost(ABC):
    """A Host for one call, whose first array is `first`. The native module sees what `lend` and `empty` return."""

    def __init__(self, first: Any, library: Any) -> None:
        self.first, self.library = first, library

    @abstractmethod
    def lend(self, name: str, array: Any, *, written: bool = False) -> Any:
        """Returns the array's memory. An input that no kernel can read where it lies is copied."""

    @abstractmethod
    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: int) -> Any:
        """See Host."""

    @abstractmethod
    def finish(self, results: Sequence[Any] = ()) -> list[Any]:
        """Ends the call. Returns what `empty` made as arrays of the caller's kind."""

    def lend_all(self, arrays: Arrays, written: Container[str] = ()) -> Arrays:
        """Is `lend` for each."""
        return {name: self.lend(name, array, written=name in written) for name, array in arrays.items()}

    def upload(self, numbers: Any) -> Any:
        """Returns a NumPy array's numbers on the call's device."""
        return numbers

    def wait(self) -> None:  # noqa: B027 (most have nothing to wait for)
        """Returns when all that was enqueued to write the lent arrays is done."""

    def evaluate(self, formula: Callable[[Any, Sequence[Any]], Any], arrays: Sequence[Any]) -> Any:
        """Returns formula(library, arrays), for a library that has NumPy's functions."""
        return formula(self.library, arrays)

    def threads(self) -> int:
        """See Host."""
        return 0


def _element(dtype: int, *, has_bf16: bool) -> Any:
    if dtype == DTYPE_CODES["bf16"] and not has_bf16:
        raise Error("a result is bf16, which NumPy lacks; expected f16 or f32")
    return np.dtype(_ELEMENTS[dtype])


def _as_numpy(name: str, array: Any, written: bool) -> Any:
    if not isinstance(array, np.ndarray):
        if not hasattr(array, "__dlpack__"):
            raise Error(f"'{name}' is a {type(array).__name__}; expected an array")
        try:
            array = np.from_dlpack(array)
        except (BufferError, RuntimeError) as error:
            message = f"'{name}' must be of the first array's library, or an array that NumPy can view: {error}"
            raise Error(message, "unsupported") from error
    if array.dtype.kind not in "fbiu":
        raise Error(f"'{name}' has elements of type {array.dtype}; expected floats, integers or booleans")
    if array.flags.aligned and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return array
    return _copied(name, array, written)


def _copied(name: str, array: Any, written: bool) -> Any:
    if written:
        raise Error(f"'{name}' is reversed, misaligned or byte-swapped; expected an array that can be written in place")
    return array.astype(array.dtype.newbyteorder("="))


class NumpyHost(ArrayHost):
    """NumPy, and any other library whose arrays it can view."""

    def lend(self, name: str, array: Any, *, written: bool = False) -> Any:
        return _as_numpy(name, array, written)

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: int) -> Any:
        element = _element(dtype, has_bf16=False)
        return np.ndarray(shape, element, strides=[stride * element.itemsize for stride in strides])

    def finish(self, results: Sequence[Any] = ()) -> list[Any]:
        if isinstance(self.first, np.ndarray) or not hasattr(self.first, "__array_namespace__"):
            return list(results)
        return [self.first.__array_namespace__().from_dlpack(result) for result in results]

    def evaluate(self, formula: Callable[[Any, Sequence[Any]], Any], arrays: Sequence[Any]) -> Any:
        return self.finish([formula(np, [self.lend("a part", array) for array in arrays])])[0]


@dataclass
class _Loan:
    """An array that may be on a GPU, with the stream to work on. Exporting it orders nothing."""

    array: Any
    stream: int
    export: dict[str, Any]
    order: Sequence[int] | None = None
    """How to transpose a result that its library could only allocate in row-major order."""

    def __dlpack__(self, max_version: tuple[int, int]) -> Any:
        return self.array.__dlpack__(max_version=max_version, **self.export)

    def __getattr__(self, name: str) -> Any:
        if name not in ("dtype", "shape"):
            raise AttributeError(name)
        return getattr(self.array, name)


def _row_major(shape: Shape, strides: Shape) -> tuple[Shape, Sequence[int] | None]:
    """Returns the shape of a row-major array, and the transposition that gives it this shape and these strides."""
    long = [stride for size, stride in zip(shape, strides, strict=True) if size != 1]
    if long == sorted(long, reverse=True):
        return shape, None
    outer_first = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return tuple(shape[axis] for axis in outer_first), [outer_first.index(axis) for axis in range(len(shape))]


class _LoanHost(ArrayHost):
    @abstractmethod
    def _allocate(self, shape: Shape, element: Any) -> _Loan: ...

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: int) -> Any:
        shape, order = _row_major(shape, strides)
        loan = self._allocate(shape, _element(dtype, has_bf16="ml_dtypes" in sys.modules))
        loan.order = order
        return loan

    def finish(self, results: Sequence[Any] = ()) -> list[Any]:
        return [loan.array if loan.order is None else loan.array.transpose(loan.order) for loan in results]


class CupyHost(_LoanHost):
    """Works on CuPy's current stream, with its allocator, as CuPy's own functions do."""

    def __init__(self, first: Any, library: Any) -> None:
        super().__init__(first, library)
        self._stream = library.cuda.get_current_stream(first.device.id)

    def lend(self, name: str, array: Any, *, written: bool = False) -> Any:
        if not isinstance(array, self.library.ndarray):
            return _as_numpy(name, array, written)
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            with array.device:
                array = _copied(name, array, written)
        return _Loan(array, self._stream.ptr, {"stream": -1})

    def _allocate(self, shape: Shape, element: Any) -> _Loan:
        with self.first.device:
            return _Loan(self.library.empty(shape, element), self._stream.ptr, {"stream": -1})

    def upload(self, numbers: Any) -> Any:
        with self.first.device:
            return self.library.asarray(numbers)

    def wait(self) -> None:
        self._stream.synchronize()


class JaxHost(_LoanHost):
    """JAX lends no stream. So a call waits for its inputs, runs on the default stream, and waits for that."""

    def __init__(self, first: Any, jax: Any) -> None:
        super().__init__(first, jax.numpy)
        self._jax = jax
        self._held: list[Any] = []  # JAX would reuse a workspace as soon as it was dropped.

    def lend(self, name: str, array: Any, *, written: bool = False) -> Any:
        if not isinstance(array, self._jax.Array):
            return _as_numpy(name, array, written)
        if isinstance(array, self._jax.core.Tracer):
            raise Error(f"'{name}' is being traced by JAX; expected a call outside jit, grad and vmap", "unsupported")
        if written:
            raise Error(f"'{name}' is a JAX array, which never changes; expected one that can be written")
        if len(array.devices()) > 1:
            raise Error(f"'{name}' is spread over {len(array.devices())} devices; expected one", "unsupported")
        self._held.append(array.block_until_ready())
        return _Loan(array, 0, {})

    def _allocate(self, shape: Shape, element: Any) -> _Loan:
        (device,) = self.first.devices()
        loan: _Loan = self.lend("the result", self.library.zeros(shape, element, device=device))
        return loan

    def upload(self, numbers: Any) -> Any:
        self.lend("q", self.first)
        with self._jax.enable_x64(True):
            return self._jax.device_put(numbers, *self.first.devices())

    def finish(self, results: Sequence[Any] = ()) -> list[Any]:
        (device,) = self.first.devices()
        if device.platform == "gpu":
            _native.synchronize(device.local_hardware_id)
        return super().finish(results)


def host_of(first: Any) -> ArrayHost:
    """Returns the host for a call, by its first array. It imports no library."""
    if type(first) is not np.ndarray:
        if (cupy := sys.modules.get("cupy")) and isinstance(first, cupy.ndarray):
            return CupyHost(first, cupy)
        if (jax := sys.modules.get("jax")) and isinstance(first, jax.Array):
            return JaxHost(first, jax)
    return NumpyHost(first, np)
