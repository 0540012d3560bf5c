"""Replaces the products and convolutions of one of Inductor's graphs, and the work around them, by Fusium's."""

import itertools
import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from fusium._options import Geometry
from fusium.torch._chains import Chain, Step, chains_after, same_shape, value_of
from fusium.torch._convolution import geometry_of
from fusium.torch._layer_operators import CONV_GRADIENT, LAYER, WEIGHT_GRADIENT

aten = torch.ops.aten
_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_SEE_STRIDES = aten.as_strided.default, aten.as_strided_scatter.default, aten.view_as_complex.default, aten.view.dtype


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _through_padding(x: Any, geometry: Geometry) -> tuple[Any, Geometry]:
    """Moves zeros around x into a convolution's own padding."""
    stride, before, after, dilation, extra, groups, transposed = geometry
    if transposed or x.target is not aten.constant_pad_nd.default or len(x.all_input_nodes) > 1:
        return x, geometry
    source, sides, *fill = x.args
    spatial = value_of(x).dim() - 2
    if any(fill) or min(sides, default=0) < 0 or any(sides[2 * spatial :]):
        return x, geometry
    sides = [*sides, *[0] * 2 * spatial]
    before, after = (
        [own[axis % len(own)] + sides[2 * (spatial - 1 - axis) + side] for axis in range(spatial)]
        for side, own in enumerate((before, after))
    )
    return source, (stride, before, after, dilation, extra, groups, transposed)


class Fusion:
    """One run over a graph, forward or backward."""

    def __init__(self, graph: Graph, ops: Sequence[str], devices: Sequence[str]) -> None:
        self.graph, self.devices = graph, devices
        self.rewrites: dict[Any, Any] = {}
        if "linear" in ops:
            self.rewrites |= {aten.mm.default: self._product, aten.addmm.default: self._product}
        if "conv" in ops:
            self.rewrites |= {aten.convolution.default: self._conv, aten.convolution_backward.default: self._gradients}
        nodes = list(graph.nodes)
        # A layer moves down to the end of its chain, but not past a write to memory.
        self.writes_before = dict(zip(nodes, itertools.accumulate(map(int, map(_mutates, nodes))), strict=True))
        opaque = any(n.target in _SEE_STRIDES or isinstance(n.target, torch._ops.HigherOrderOperator) for n in nodes)
        self.channels_last = config.layout_optimization and not opaque

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if node.target in self.rewrites and all(map(self._takes, node.all_input_nodes)):
                self.rewrites[node.target](node)
        self.graph.eliminate_dead_code()

    def _takes(self, node: Node) -> bool:
        value = value_of(node)
        return (
            isinstance(value, torch.Tensor)
            and value.layout == torch.strided
            and value.device.type in self.devices
            and value.dtype in _TYPES
            and not statically_known_true(value.numel() == 0)
        )

    def _call(self, target: Any, *arguments: Any) -> Node:
        node = self.graph.call_function(target, arguments)
        with V.fake_mode:
            node.meta["val"] = target(*map_arg(arguments, value_of))
        return node

    def _replace(self, old: Node, target: Any, *arguments: Any) -> None:
        """The new node starts with the old description. Inductor then corrects it, and all that depends on it."""
        new = self.graph.call_function(target, arguments)
        new.meta.update({key: old.meta[key] for key in ("val", "stack_trace") if key in old.meta})
        old.replace_all_uses_with(new)

    def _folded(self, steps: Sequence[Step]) -> Iterator[Step]:
        """Makes a batch norm one multiplication and one addition."""
        for normalizes, group in itertools.groupby(steps, lambda step: step.normalizes):
            run = list(group)
            if not normalizes or [step.op[0] for step in run] != ["sub", "mul", "mul", "add"]:
                yield from run
                continue
            mean, inverse_deviation, weight, bias = (step.operand for step in run)
            scale = self._call(aten.mul.Tensor, inverse_deviation, weight)
            yield Step(("mul", None, None), scale)
            yield Step(("add", None, None), self._call(aten.sub.Tensor, bias, self._call(aten.mul.Tensor, mean, scale)))

    def _longest_chain(self, layer: Node, is_linear: bool) -> Chain:
        writes = self.writes_before[layer]
        return [chain for chain in chains_after(layer, is_linear) if self.writes_before.get(chain.result) == writes][-1]

    def _layer(self, chain: Chain, operands: tuple[Any, ...], geometry: Geometry | None, last: bool) -> None:
        steps = list(self._folded(chain.steps))
        others = [step.operand for step in steps if step.operand is not None]
        self._replace(chain.result, LAYER, *operands, others, json.dumps([[step.op for step in steps], geometry, last]))

    def _product(self, node: Node) -> None:
        *added, x, matrix = node.args
        if any(scale != 1 for scale in node.kwargs.values()):
            return
        left, right = value_of(x), value_of(matrix)
        if not added and statically_known_true((left.stride(0) == 1) & (left.stride(1) > 1) & (right.stride(1) == 1)):
            with self.graph.inserting_before(node):
                self._replace(node, WEIGHT_GRADIENT, x, matrix)
            return
        is_bias = bool(added) and same_shape(value_of(added[0]).shape, right.shape[1:])
        if added and not is_bias:
            return
        chain = self._longest_chain(node, is_linear=isinstance(left.shape[1], int))
        with self.graph.inserting_before(chain.result):
            if chain.rows is not None:
                x = self._call(aten.reshape.default, x, [*chain.rows, left.shape[1]])
            weight = self._call(aten.permute.default, matrix, [1, 0])
            self._layer(chain, (x, weight, added[0] if added else None), None, last=False)

    def _conv(self, node: Node) -> None:
        x, weight, bias, *options = node.args
        x, geometry = _through_padding(x, geometry_of(*options))  # type: ignore[arg-type]
        chain = self._longest_chain(node, is_linear=False)
        result = value_of(node)
        last = result.dim() > 3 and (self.channels_last or statically_known_true(result.stride(1) < result.stride(-1)))
        with self.graph.inserting_before(chain.result):
            self._layer(chain, (x, weight, bias), geometry, last)

    def _gradients(self, node: Node) -> None:
        dy, x, weight, _, *options, _ = node.args
        geometry = json.dumps(geometry_of(*options))  # type: ignore[arg-type]
        if not self.channels_last:  # Its results have to be laid out as PyTorch's, which the operator itself sees to.
            return
        with self.graph.inserting_before(node):
            for user in node.users:
                if user.target is operator.getitem and user.users:
                    self._replace(user, CONV_GRADIENT, dy, x, weight, user.args[1], geometry)
