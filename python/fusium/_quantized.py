"""Quantized keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple, final

from fusium._arrays import DTYPE_CODES, ELEMENTS, Arrays, Nibbles, dtype_of, is_torch
from fusium._errors import Error
from fusium._hosts import host_of
from fusium._native import Tensor

Group = int | Literal["token", "channel", "head", "tensor"]
Format = tuple[int, int | None, int, int, int | None]
"""The data's type; the place of a group's name in PER, or else its columns; the scales' type; the zero points'."""

PER = ("token", "channel", "head", "tensor")
_FOUR_BITS = ("s4", "u4")
_DATA = ("s8", "u8", *_FOUR_BITS)
_SCALES = ("f16", "bf16", "f32")
_ZERO_POINTS = (*_DATA, "s32")


def _check_choice(name: str, value: Any, known: tuple[str, ...]) -> None:
    if value not in known:
        raise Error(f"{name} is {value!r}; expected one of {', '.join(known)}")


def _check_group(group: Any, columns: int) -> None:
    if isinstance(group, str):
        _check_choice("group", group, PER)
    elif not isinstance(group, (int, Integral)) or group < 1 or columns % int(group) != 0:
        raise Error(f"group is {group!r}; expected a divisor of {columns}, the head size, or one of {', '.join(PER)}")


def _check_holds(name: str, array: Any, dtype: str) -> None:
    if dtype_of(name, array) != ("u8" if dtype in _FOUR_BITS and not isinstance(array, Tensor) else dtype):
        raise Error(f"'{name}' has elements of type {array.dtype}; expected {ELEMENTS[dtype]}, which holds {dtype}")


def _columns(array: Any) -> int:
    columns: int = array.shape[-1] if len(array.shape) > 0 else 1
    return columns


@final
@dataclass(frozen=True, eq=False)
class Quantized:
    """K or V, of shape (..., H, L, D), as integers that stand for (data - zero_points) * scales.

    An array holds 4-bit elements as uint8 with half as many columns, rounded up, and the even one in the low nibble.
    """

    data: Any
    scales: Any
    """In float16, bfloat16 or float32. They broadcast to (..., H, L, groups), and so do the zero points."""
    zero_points: Any
    """May be None."""
    dtype: str
    """The data's: "s8", "u8", "s4" or "u4"."""
    group: Group
    """The neighbouring columns that share a scale, or what has one of its own."""
    zero_point_dtype: str | None = None
    """By default the array's own; but uint8 in the scales' shape, halved, is 4 bits that are signed as the data is.
    For a single group, where halving changes nothing, that holds only beside 4-bit data."""

    def __post_init__(self) -> None:
        _check_choice("dtype", self.dtype, _DATA)
        _check_holds("data", self.data, self.dtype)
        if len(self.data.shape) < 2:
            raise Error(f"'data' has shape {tuple(self.data.shape)}; expected (..., length, head size)")
        _check_choice("the type of 'scales'", dtype_of("scales", self.scales), _SCALES)
        _check_group(self.group, self.shape[-1])
        self._check_scales()
        if self.zero_points is not None:
            self._check_zero_points()

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the numbers that it stands for."""
        packed = self.dtype in _FOUR_BITS and not isinstance(self.data, Tensor)
        return (*self.data.shape[:-1], self.data.shape[-1] * (2 if packed else 1))

    @property
    def parts(self) -> tuple[Any, ...]:
        """The data, the scales and any zero points."""
        return (self.data, self.scales) if self.zero_points is None else (self.data, self.scales, self.zero_points)

    def map(self, change: Callable[[Any], Any]) -> "Quantized":
        """Returns it with each part changed, as by taking some tokens or moving to a device."""
        zero_points = None if self.zero_points is None else change(self.zero_points)
        return Quantized(
            change(self.data), change(self.scales), zero_points, self.dtype, self.group, self.zero_point_dtype
        )

    def dequantize(self) -> Any:
        """Returns the numbers that it stands for, in float32."""
        if is_torch(self.data):
            import torch  # noqa: PLC0415 (PyTorch is optional)

            return self._evaluate(torch, self.parts)
        return host_of(self.data).evaluate(self._evaluate, self.parts)

    def arguments(self, name: str) -> tuple[Arrays, Nibbles]:
        """Returns the parts by name, and the 4-bit ones among them, as the native module takes arrays."""
        arrays = {name: self.data, f"{name}.scales": self.scales}
        nibbles = {name: (DTYPE_CODES[self.dtype], 2 * self.data.shape[-1])} if self.dtype in _FOUR_BITS else {}
        if self.zero_points is not None:
            arrays[f"{name}.zero_points"] = self.zero_points
            if (dtype := self._zero_point_dtype) in _FOUR_BITS:
                nibbles[f"{name}.zero_points"] = DTYPE_CODES[dtype], _columns(self.scales)
        return arrays, nibbles

    @property
    def _zero_point_dtype(self) -> str:
        if self.zero_point_dtype is not None:
            return self.zero_point_dtype
        own = dtype_of("zero_points", self.zero_points)
        groups = _columns(self.scales)
        halved = tuple(self.zero_points.shape) == (*self.scales.shape[:-1], (groups + 1) // 2)
        packed = own == "u8" and halved and (groups > 1 or self.dtype in _FOUR_BITS)
        return f"{self.dtype[0]}4" if packed and not isinstance(self.zero_points, Tensor) else own

    def _check_broadcasts(self, name: str, array: Any, columns: Sequence[int]) -> None:
        rows, own = self.shape[:-1], tuple(array.shape[:-1])
        fits = len(own) <= len(rows) and all(size in (1, rows[d - len(own)]) for d, size in enumerate(own))
        if not fits or _columns(array) not in columns:
            raise Error(
                f"'{name}' has shape {tuple(array.shape)}; expected one that broadcasts to {(*rows, columns[0])}"
            )

    def _check_scales(self) -> None:
        shape = tuple(self.scales.shape)
        if not isinstance(self.group, str):
            ends: tuple[int, ...] = (self.shape[-1] // self.group,)
        else:
            ends = {"token": (1,), "channel": (1, self.shape[-1]), "head": (1, 1), "tensor": (1,) * len(shape)}[
                self.group
            ]
        padded = (1,) * len(ends) + shape
        if padded[len(shape) :] != ends:
            sizes = ", ".join(map(str, ends))
            raise Error(
                f"'scales' has shape {shape}; expected (..., {sizes}), for group {self.group!r} of {self.shape}"
            )
        self._check_broadcasts("scales", self.scales, [_columns(self.scales)])

    def _check_zero_points(self) -> None:
        dtype, groups = self._zero_point_dtype, _columns(self.scales)
        _check_choice("the type of 'zero_points'", dtype, _ZERO_POINTS)
        _check_holds("zero_points", self.zero_points, dtype)
        packed = dtype in _FOUR_BITS and not isinstance(self.zero_points, Tensor)
        self._check_broadcasts("zero_points", self.zero_points, [(groups + 1) // 2] if packed else [groups, 1])

    def _evaluate(self, library: Any, parts: Any) -> Any:
        """`library` is that of the parts."""

        def numbers(array: Any, dtype: str, columns: int) -> Any:
            if dtype not in _FOUR_BITS:
                return library.asarray(array, dtype=library.float32)
            pairs = library.stack((array & 15, array >> 4), -1).reshape((*array.shape[:-1], 2 * array.shape[-1]))
            sign = 8 if dtype == "s4" else 0
            return library.asarray(pairs[..., :columns] ^ sign, dtype=library.float32) - sign

        def spread(array: Any) -> Any:
            groups = _columns(array)
            if groups == 1:
                return array
            wide = library.broadcast_to(array[..., None], (*array.shape, self.shape[-1] // groups))
            return wide.reshape((*array.shape[:-1], self.shape[-1]))

        values = numbers(parts[0], self.dtype, self.shape[-1])
        if self.zero_points is not None:
            values = values - spread(numbers(parts[2], self._zero_point_dtype, _columns(self.scales)))
        return values * spread(library.asarray(parts[1], dtype=library.float32))


class Request(NamedTuple):
    """What `quantize` is asked for, checked, and with its defaults filled in."""

    dtype: str
    group: Group
    scale_dtype: str
    zero_point_dtype: str | None

    @staticmethod
    def of(x: Any, dtype: str, group: Group, scale_dtype: str | None, zero_points: bool | str | None) -> "Request":
        own = dtype_of("x", x)
        _check_choice("dtype", dtype, _DATA)
        _check_group(group, _columns(x))
        if scale_dtype is None:
            scale_dtype = own if own in _SCALES else "f32"
        _check_choice("scale_dtype", scale_dtype, _SCALES)
        if zero_points is None:
            zero_points = dtype.startswith("u")
        if isinstance(zero_points, bool):
            return Request(dtype, group, scale_dtype, dtype if zero_points else None)
        _check_choice("zero_points", zero_points, _ZERO_POINTS)
        return Request(dtype, group, scale_dtype, zero_points)

    @property
    def format(self) -> Format:
        per, columns = (PER.index(self.group), 0) if isinstance(self.group, str) else (None, int(self.group))
        zero_points = None if self.zero_point_dtype is None else DTYPE_CODES[self.zero_point_dtype]
        return DTYPE_CODES[self.dtype], per, columns, DTYPE_CODES[self.scale_dtype], zero_points

    def result(self, parts: list[Any]) -> Quantized:
        zero_points = parts[2] if len(parts) > 2 else None
        return Quantized(parts[0], parts[1], zero_points, self.dtype, self.group, self.zero_point_dtype)
