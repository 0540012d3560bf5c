"""Recognizes activations in a graph, where they arrive taken apart, by tracing each and comparing."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Node
from torch.nn import functional

from fusium._options import PostOps

_A, _B = 0.123456, 0.654321
"""Stand for a post-op's parameters."""
_MOST_NODES = 24
_FORMULAS: list[tuple[str, Callable[[Tensor], Tensor]]] = [
    *(
        (name, getattr(functional, name))
        for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "mish", "softplus")
    ),
    ("leaky_relu", lambda x: functional.leaky_relu(x, _A)),
    ("elu", lambda x: functional.elu(x, _A)),
    ("hardtanh", lambda x: functional.hardtanh(x, _A, _B)),
    ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
    # As they arrive where Inductor has dropped the multiplications by one.
    ("elu", lambda x: torch.where(x > 0, x, x.expm1() * _A)),
    ("elu", lambda x: torch.where(x > 0, x, x.expm1())),
    # As models spell them out.
    ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    ("silu", lambda x: x * x.sigmoid()),
    ("square", lambda x: x**2),
]


class Activation(NamedTuple):
    """A post-op, and the node that has its result."""

    ops: PostOps
    result: Node


@functools.cache
def _pattern(formula: Callable[[Tensor], Tensor]) -> Node:
    """Returns the formula's last node."""
    graph = fwd_only(lambda x: formula(x), [torch.empty(2)]).graph  # noqa: PLW0108 (the tracer would fill in defaults)
    return graph.output_node().all_input_nodes[0]


def is_cast(node: Node, dtype: torch.dtype) -> bool:
    """Says whether the node only goes between a layer's type and the one that its post-ops are computed in."""
    types = dtype, torch.promote_types(dtype, torch.float32)
    return node.target is torch.ops.prims.convert_element_type.default and node.args[1] in types


class _Match:
    """One comparison of a pattern with nodes that depend on `source`."""

    def __init__(self, source: Node, dtype: torch.dtype) -> None:
        self.source, self.dtype = source, dtype
        self.nodes: set[Node] = set()
        self.parameters: dict[float, float] = {}

    def same(self, pattern: Any, value: Any) -> bool:
        if not isinstance(pattern, Node):
            if pattern in (_A, _B) and isinstance(value, (int, float)):
                return self.parameters.setdefault(pattern, value) == value
            return bool(pattern == value)
        while isinstance(value, Node) and value is not self.source and is_cast(value, self.dtype):
            self.nodes.add(value)
            value = value.args[0]
        if pattern.op == "placeholder" or value is self.source:
            return pattern.op == "placeholder" and value is self.source
        if not isinstance(value, Node) or (value.target, value.kwargs) != (pattern.target, pattern.kwargs):
            return False
        self.nodes.add(value)
        return len(value.args) == len(pattern.args) and all(map(self.same, pattern.args, value.args))


def find_activation(source: Node, dtype: torch.dtype) -> Activation | None:
    """Returns the activation that is all that uses `source`, the result of a layer of this type."""
    functions = [source]  # Of the source alone, each after its inputs.
    for node in functions:
        for user in node.users:
            if len(functions) < _MOST_NODES and user not in functions and set(user.all_input_nodes) <= set(functions):
                functions.append(user)
    for result in functions[:0:-1]:
        for name, formula in _FORMULAS:
            match = _Match(source, dtype)
            if not match.same(_pattern(formula), result):
                continue
            a, b = match.parameters.get(_A), match.parameters.get(_B)
            private = all(set(node.users) <= match.nodes for node in (match.nodes | {source}) - {result})
            if private and (a is None or b is None or a <= b):
                return Activation([(name, a, b)], result)
    return None
