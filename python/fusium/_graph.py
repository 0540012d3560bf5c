"""The graph API. It mirrors the C++ one, which docs/cpp.md describes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fusium import _lazy, _native
from fusium._arrays import DTYPE_CODES, Arrays, is_torch
from fusium._attention import Causal, Window, merge_arguments, sdpa_arguments, seed_numbers
from fusium._cache import store_arguments
from fusium._constant import Constant
from fusium._errors import Error
from fusium._hosts import host_of
from fusium._native import Tensor
from fusium._options import Padding, PerAxis, Post, geometry, split_post
from fusium._quantized import Group, Quantized, Request

_LAYOUTS = {"contiguous": 0, "bhsd": 0, "channels_first": 0, "bshd": 1, "channels_last": 2}


def describe(dtype: str, shape: Sequence[int], layout: str, strides: Sequence[int] | None) -> _native.TensorDesc:
    """Returns a tensor's description, from its strides or else its layout."""
    for what, value, known in (("dtype", dtype, DTYPE_CODES), ("layout", layout, _LAYOUTS)):
        if value not in known:
            raise Error(f"{what} is {value!r}; expected one of {', '.join(known)}")
    return _native.TensorDesc(DTYPE_CODES[dtype], shape, strides, _LAYOUTS[layout])


def _describe_array(array: Any, *nibbles: int) -> _native.TensorDesc:
    return _native.TensorDesc.of(array if is_torch(array) else host_of(array).lend("like", array), *nibbles)


def _checked(tensors: Arrays) -> Arrays:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise Error(
                f"'{name}' is a {type(tensor).__name__}; expected a tensor that the graph has made, not an array"
            )
    return tensors


def _take_seed(tensors: Arrays, dropout: float, seed: Any) -> tuple[int, int]:
    """Returns the seed and the offset. A tensor that holds them joins the others instead."""
    numbers = seed_numbers(seed) if dropout else (0, 0)
    if numbers is None:
        tensors["seed"] = seed
    return numbers or (0, 0)


def _pairs(tensor: Tensor | Quantized, array: Any) -> list[tuple[Tensor, Any]]:
    """Returns each tensor with its array."""
    if not isinstance(tensor, Quantized):
        return [(tensor, array)]
    if not isinstance(array, Quantized) or array.dtype != tensor.dtype or len(array.parts) != len(tensor.parts):
        zero_points = "without" if tensor.zero_points is None else "with"
        raise Error(
            f"'{tensor.data.name}' is quantized; expected a Quantized of {tensor.dtype}, {zero_points} zero points"
        )
    return list(zip(tensor.parts, array.parts, strict=True))


def device_index(device: Any) -> int:
    """Returns a GPU's number, or -1 for the CPU."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if match is None:
        raise Error(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    return -1 if match[0] == "cpu" else int(match[1] or 0)


class Plan:
    """A graph compiled for one device and fixed shapes."""

    def __init__(self, plan: _native.Plan, constants: list[Constant]) -> None:
        self._plan = plan
        self._constants = constants  # The plan reads their memory.

    @property
    def workspace_size(self) -> int:
        """The bytes that each `execute` takes from the arrays' framework."""
        return self._plan.workspace_size

    @property
    def steps(self) -> list[tuple[str, str]]:
        """The nodes and the engine of each call that the plan makes."""
        return self._plan.steps

    def execute(self, arrays: Mapping[Any, Any]) -> None:
        """Runs the graph on an array for each input and output, which must have its type, shape and strides."""
        if not arrays:
            raise Error("no array is given; expected one for each input and output")
        bound = [pair for tensor, array in arrays.items() for pair in _pairs(tensor, array)]
        writes = self._plan.writes
        if is_torch(bound[0][1]):
            self._plan.execute(_lazy.tensors.host_for([(key.name, array, writes(key)) for key, array in bound]), bound)
        else:
            host = host_of(bound[0][1])
            self._plan.execute(host, [(key, host.lend(key.name, array, written=writes(key))) for key, array in bound])
            host.finish()


class Graph:
    """Operations on tensors of fixed shapes. The nodes take the options of the functions of the same names."""

    def __init__(self) -> None:
        self.native = _native.Graph()
        self._constants: list[Constant] = []

    def input(
        self,
        name: str,
        dtype: str = "f32",
        shape: Sequence[int] = (),
        *,
        layout: str = "contiguous",
        strides: Sequence[int] | None = None,
        like: Any = None,
    ) -> Tensor:
        """Adds an input that has a type, a shape, and a layout or strides; or that is described `like` an array."""
        return self.native.input(
            name, describe(dtype, shape, layout, strides) if like is None else _describe_array(like)
        )

    def quantized_input(self, name: str, like: Quantized) -> Quantized:
        """Adds inputs for a cache's data, scales and zero points. `execute` takes the result as one key."""
        if not isinstance(like, Quantized):
            raise Error(f"'like' is a {type(like).__name__}; expected a Quantized")
        arrays, nibbles = like.arguments(name)
        parts = [self.native.input(key, _describe_array(array, *nibbles.get(key, ()))) for key, array in arrays.items()]
        return Quantized(parts[0], parts[1], parts[2] if len(parts) > 2 else None, like.dtype, like.group)

    def constant(self, name: str, weight: Constant) -> Tensor:
        """Adds a tensor whose data the plan holds."""
        self._constants.append(weight)
        return self.native.constant(name, weight.native)

    def sdpa(
        self,
        q: Tensor,
        k: Tensor | Quantized,
        v: Tensor | Quantized,
        *,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | Tensor | None = None,
        invert_scale: bool = False,
        window: Window | None = None,
        softcap: float | None = None,
        alibi: Tensor | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
        seed: int | tuple[int, int] | Tensor | None = None,
        q_lengths: Tensor | None = None,
        kv_lengths: Tensor | None = None,
        q_offsets: Tensor | None = None,
        kv_offsets: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_rest: bool = False,
        name: str = "",
    ) -> tuple[Tensor, ...]:
        """Returns the output, the LSE and, if asked, what rounding the LSE lost. Dropout needs a `seed`."""
        optional = mask, alibi, sinks, q_lengths, kv_lengths, q_offsets, kv_offsets, page_table
        tensors, _, settings = sdpa_arguments(q, k, v, optional, causal, scale, invert_scale, window, softcap, dropout)
        numbers = _take_seed(tensors, dropout, seed)
        return tuple(self.native.sdpa(_checked(tensors), settings, numbers, name)[: 3 if return_lse_rest else 2])

    def sdpa_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        forward: Sequence[Tensor],
        d_o: Tensor,
        *,
        d_lse: Tensor | None = None,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | Tensor | None = None,
        invert_scale: bool = False,
        window: Window | None = None,
        softcap: float | None = None,
        alibi: Tensor | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
        seed: int | tuple[int, int] | Tensor | None = None,
        q_lengths: Tensor | None = None,
        kv_lengths: Tensor | None = None,
        q_offsets: Tensor | None = None,
        kv_offsets: Tensor | None = None,
        deterministic: bool = False,
        name: str = "",
    ) -> dict[str, Tensor]:
        """Takes what `sdpa` returned for the same arguments as `forward`, and the gradients of its output and LSE.

        Returns:
            The gradients by name: of "q", "k" and "v", and of an additive "mask" and the "sinks" if there are any. All
            but the mask's have the whole batch and every head. Only those that an output needs are computed.
        """
        if not isinstance(forward, (tuple, list)) or len(forward) not in (2, 3):
            raise Error(f"forward is {forward!r:.60}; expected (o, lse) or (o, lse, lse_rest)")
        optional = mask, alibi, sinks, q_lengths, kv_lengths, q_offsets, kv_offsets, None
        tensors, _, settings = sdpa_arguments(q, k, v, optional, causal, scale, invert_scale, window, softcap, dropout)
        tensors.update(zip(("o", "lse", "lse_rest"), forward, strict=False), d_o=d_o)
        if d_lse is not None:
            tensors["d_lse"] = d_lse
        numbers = _take_seed(tensors, dropout, seed)
        return self.native.sdpa_backward(_checked(tensors), settings, numbers, bool(deterministic), name)

    def merge(self, outputs: Sequence[Tensor], lses: Sequence[Tensor], *, name: str = "") -> tuple[Tensor, Tensor]:
        """Returns the output and the LSE of attention over all of the parts' keys."""
        o, lse = self.native.merge(list(_checked(merge_arguments(outputs, lses)).values()), name)
        return o, lse

    def store(
        self,
        cache: Tensor | Quantized,
        new: Tensor,
        positions: Tensor,
        page_table: Tensor | None = None,
        *,
        name: str = "",
    ) -> None:
        """Writes into an input, or a view of one. Later nodes see what it wrote, and earlier ones do not."""
        self.native.store(_checked(store_arguments(cache, new, positions, page_table)[0]), name)

    def quantize(
        self,
        x: Tensor,
        dtype: str,
        group: Group = "token",
        *,
        scale_dtype: str | None = None,
        zero_points: bool | str | None = None,
        name: str = "",
    ) -> Quantized:
        """Returns a Quantized of tensors, for `sdpa` or `output`."""
        request = Request.of(x, dtype, group, scale_dtype, zero_points)
        return request.result(self.native.quantize(_checked({"x": x})["x"], request.format, name))

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        post: Post = (),
        tf32: bool = False,
        name: str = "",
    ) -> Tensor:
        """Adds a linear layer."""
        return self.native.weighted(x, weight, bias, *split_post(post), None, tf32, name)

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: PerAxis = 0,
        post: Post = (),
        tf32: bool = False,
        name: str = "",
    ) -> Tensor:
        """Adds a convolution."""
        options = geometry(stride, padding, dilation, groups, transposed, output_padding)
        return self.native.weighted(x, weight, bias, *split_post(post), options, tf32, name)

    def linear_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, *, tf32: bool = False, name: str = ""
    ) -> tuple[Tensor, ...]:
        """Returns the gradients of x, the weight and the bias. Only those that an output needs are computed."""
        return tuple(self.native.weighted_backward(dy, x, weight, None, tf32, name))

    def conv_backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: PerAxis = 0,
        tf32: bool = False,
        name: str = "",
    ) -> tuple[Tensor, ...]:
        """Is like `linear_backward`, with the options of the forward convolution."""
        options = geometry(stride, padding, dilation, groups, transposed, output_padding)
        return tuple(self.native.weighted_backward(dy, x, weight, options, tf32, name))

    def unary_backward(self, op: str, dy: Tensor, x: Tensor, a: float | None = None, b: float | None = None) -> Tensor:
        """Returns dy times the derivative at x."""
        return self.native.unary_backward(op, dy, x, a, b)

    def binary_backward(
        self, op: str, dy: Tensor, x: Tensor, other: Tensor, alpha: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of x and of `other`, both in the result's shape."""
        return self.native.binary_backward(op, dy, x, other, alpha)

    def unary(self, op: str, x: Tensor, a: float | None = None, b: float | None = None) -> Tensor:
        """Adds an elementwise node, which is fused into x's producer where that is possible."""
        return self.native.unary(op, x, a, b)

    def binary(self, op: str, x: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
        """Adds x OP alpha * other. The two broadcast against each other."""
        return self.native.binary(op, x, other, alpha)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns a view, or a copy where strides cannot give the shape. One size may be -1."""
        return self.native.reshape(x, shape)

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Returns a view with its dimensions in another order."""
        return self.native.permute(x, order)

    def slice(self, x: Tensor, dimension: int, begin: int, end: int, step: int = 1) -> Tensor:
        """Returns a view of a range of one dimension."""
        return self.native.slice(x, dimension, begin, end, step)

    def output(self, tensor: Tensor | Quantized, *, like: Any = None) -> None:
        """Marks a result as one that `execute` writes: as it was inferred, or in the type and strides of an array."""
        if not isinstance(tensor, Quantized):
            self.native.output(tensor, None if like is None else _describe_array(like))
            return
        if like is not None:
            raise Error("`like` is given for a quantized output; expected none, since it is contiguous")
        for part in tensor.parts:
            self.native.output(part, None)

    def explain(
        self, device: Any = "cpu", *, engine: str = "", prefer: Sequence[str] = (), disable: Sequence[str] = ()
    ) -> list[str]:
        """Returns every engine's answer for every step."""
        return self.native.explain(device_index(device), engine, prefer, disable)

    def build(
        self,
        device: Any = "cpu",
        *,
        threads: int = 0,
        engine: str = "",
        prefer: Sequence[str] = (),
        disable: Sequence[str] = (),
    ) -> Plan:
        """Fuses, chooses engines and compiles."""
        plan = self.native.build(device_index(device), threads, engine, prefer, disable)
        return Plan(plan, list(self._constants))
