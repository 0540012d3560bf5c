"""Finds the elementwise work after a layer, in one of Inductor's graphs, that its kernel can do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusium.torch._activations import find_activation, is_cast

aten = torch.ops.aten
_BINARY: dict[Any, str] = {
    aten.add.Tensor: "add",
    aten.sub.Tensor: "sub",
    aten.mul.Tensor: "mul",
    aten.div.Tensor: "div",
}
_MOST_STEPS = 12


@dataclass(frozen=True)
class Step:
    """A post-op with its operand, and whether it is a part of a batch norm."""

    op: tuple[str, float | None, float | None]
    operand: Node | None = None
    normalizes: bool = False


@dataclass(frozen=True)
class Chain:
    """The steps from a layer to the node `result`. `rows` has the leading sizes, if a view has split them."""

    result: Node
    steps: tuple[Step, ...] = ()
    rows: tuple[Any, ...] | None = None


def value_of(node: Any) -> Any:
    """Returns the fake tensor that describes a node's result, if there is one."""
    return node.meta.get("val")


def same_shape(first: Any, second: Any) -> bool:
    """Says whether the shapes are equal whatever their symbols stand for."""
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def _binary_step(node: Node, source: Node, dtype: torch.dtype) -> Step | None:
    name, result = _BINARY[node.target], value_of(node)
    first, second = node.args
    alpha: Any = node.kwargs.get("alpha", 1)
    commutes = name in ("add", "mul") and alpha == 1
    if first is second or not (first is source or commutes) or not isinstance(alpha, (int, float)):
        return None
    other = second if first is source else first
    if isinstance(other, (int, float)):
        if name == "div":
            return Step(("linear", 1 / other, 0)) if abs(other) > 1e-30 else None
        a, b = (other, 0) if name == "mul" else (1, other * (alpha if name == "add" else -alpha))
        return Step(("linear", a, b)) if abs(other) < 1e30 else None
    operand = value_of(other) if isinstance(other, Node) else None
    if not isinstance(other, Node) or not isinstance(operand, torch.Tensor) or operand.device != result.device:
        return None
    types = dtype, torch.promote_types(dtype, torch.float32)
    if operand.dtype not in types or not same_shape(result.shape, value_of(source).shape):
        return None
    return Step((name, None if alpha == 1 else alpha, None), other, "batch_norm" in str(node.meta.get("original_aten")))


def _longer(chain: Chain, dtype: torch.dtype, is_linear: bool) -> Chain | None:
    source = chain.result
    if activation := find_activation(source, dtype):
        return replace(chain, result=activation.result, steps=(*chain.steps, *map(Step, activation.ops)))
    if len(source.users) != 1:
        return None
    (user,) = source.users
    if is_cast(user, dtype):
        return replace(chain, result=user)
    if user.target in _BINARY and (step := _binary_step(user, source, dtype)):
        return replace(chain, result=user, steps=(*chain.steps, step))
    if user.target in (aten.view.default, aten.reshape.default) and is_linear:
        shape, sizes = value_of(user).shape, user.args[1]
        unshaped = all(step.operand is None for step in chain.steps)
        if unshaped and isinstance(sizes, (list, tuple)) and same_shape(shape[-1:], value_of(source).shape[-1:]):
            return replace(chain, result=user, rows=tuple(sizes[:-1]))
    return None


def chains_after(layer: Node, is_linear: bool) -> Iterator[Chain]:
    """Yields ever longer chains whose results have the layer's type and whose inner values nothing else uses."""
    dtype = value_of(layer).dtype
    chain: Chain | None = Chain(layer)
    while chain is not None and len(chain.steps) <= _MOST_STEPS:
        if value_of(chain.result).dtype == dtype:
            yield chain
        chain = _longer(chain, dtype, is_linear)
