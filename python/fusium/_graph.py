"""The graph API. It mirrors the C++ one, which docs/cpp.md describes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fusium import _native
from fusium._arrays import NUMPY, Host, as_numpy, is_torch
from fusium._constant import Constant
from fusium._errors import Error
from fusium._native import Tensor
from fusium._options import Causal, Padding, PerAxis, Post, causal_code, geometry, split_post

_DTYPES = {"f16": 0, "bf16": 1, "f32": 2, "f64": 3}
_LAYOUTS = {"contiguous": 0, "bhsd": 0, "channels_first": 0, "bshd": 1, "channels_last": 2}


def _describe(dtype: str, shape: Sequence[int], layout: str, strides: Sequence[int] | None) -> _native.TensorDesc:
    for what, value, known in (("dtype", dtype, _DTYPES), ("layout", layout, _LAYOUTS)):
        if value not in known:
            raise Error(f"{what} is {value!r}; expected one of {', '.join(known)}")
    return _native.TensorDesc(_DTYPES[dtype], shape, strides, _LAYOUTS[layout])


def _describe_array(array: Any) -> _native.TensorDesc:
    return _native.TensorDesc.of(array if is_torch(array) else as_numpy("like", array))


def _device_index(device: Any) -> int:
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if match is None:
        raise Error(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    return -1 if match[0] == "cpu" else int(match[1] or 0)


class Plan:
    """A graph compiled for one device and fixed shapes."""

    def __init__(self, plan: _native.Plan, outputs: set[Tensor], constants: list[Constant]) -> None:
        self._plan, self._outputs = plan, outputs
        self._constants = constants  # The plan reads their memory.

    @property
    def workspace_size(self) -> int:
        """The bytes that each `execute` takes from the arrays' framework."""
        return self._plan.workspace_size

    @property
    def steps(self) -> list[tuple[str, str]]:
        """The nodes and the engine of each call that the plan makes."""
        return self._plan.steps

    def execute(self, arrays: Mapping[Tensor, Any]) -> None:
        """Runs the graph on an array for each input and output, which must have its type, shape and strides."""
        host: Host = NUMPY
        if not arrays:
            raise Error("no array is given; expected one for each input and output")
        bound = [(tensor, array, tensor in self._outputs) for tensor, array in arrays.items()]
        if is_torch(bound[0][1]):
            import fusium.torch._tensors as tensors  # noqa: PLC0415 (PyTorch is optional)

            host = tensors.host_for([(tensor.name, array, written) for tensor, array, written in bound])
        else:
            bound = [(tensor, as_numpy(tensor.name, a, written=written), written) for tensor, a, written in bound]
        self._plan.execute(host, bound)


class Graph:
    """Operations on tensors of fixed shapes. The nodes take the options of the functions of the same names."""

    def __init__(self) -> None:
        self._graph = _native.Graph()
        self._outputs: set[Tensor] = set()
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
        return self._graph.input(
            name, _describe(dtype, shape, layout, strides) if like is None else _describe_array(like)
        )

    def constant(self, name: str, weight: Constant) -> Tensor:
        """Adds a tensor whose data the plan holds."""
        self._constants.append(weight)
        return self._graph.constant(name, weight.native)

    def sdpa(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: Causal = False,
        scale: float | None = None,
        invert_scale: bool = False,
        name: str = "",
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the LSE."""
        return self._graph.sdpa(q, k, v, causal_code(causal), scale, invert_scale, name)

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
        return self._graph.weighted(x, weight, bias, *split_post(post), None, tf32, name)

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
        return self._graph.weighted(x, weight, bias, *split_post(post), options, tf32, name)

    def unary(self, op: str, x: Tensor, a: float | None = None, b: float | None = None) -> Tensor:
        """Adds an elementwise node, which is fused into x's producer where that is possible."""
        return self._graph.unary(op, x, a, b)

    def binary(self, op: str, x: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
        """Adds x OP alpha * other. The two broadcast against each other."""
        return self._graph.binary(op, x, other, alpha)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns a view, or a copy where strides cannot give the shape. One size may be -1."""
        return self._graph.reshape(x, shape)

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Returns a view with its dimensions in another order."""
        return self._graph.permute(x, order)

    def slice(self, x: Tensor, dimension: int, begin: int, end: int, step: int = 1) -> Tensor:
        """Returns a view of a range of one dimension."""
        return self._graph.slice(x, dimension, begin, end, step)

    def output(self, tensor: Tensor, *, like: Any = None) -> None:
        """Marks a result as one that `execute` writes: as it was inferred, or in the type and strides of an array."""
        self._graph.output(tensor, None if like is None else _describe_array(like))
        self._outputs.add(tensor)

    def explain(
        self, device: Any = "cpu", *, engine: str = "", prefer: Sequence[str] = (), disable: Sequence[str] = ()
    ) -> list[str]:
        """Returns every engine's answer for every step."""
        return self._graph.explain(_device_index(device), engine, prefer, disable)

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
        plan = self._graph.build(_device_index(device), threads, engine, prefer, disable)
        return Plan(plan, set(self._outputs), list(self._constants))
