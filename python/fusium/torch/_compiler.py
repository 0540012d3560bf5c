"""Joins the drop-in to torch.compile."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph

# Code from Inductor's cache calls these operators without the pass having run.
import fusium.torch._layer_operators  # noqa: F401
from fusium.torch._direct_calls import tell_inductor


class _Pass(CustomGraphPass):
    """Runs the user's own pass, and then puts Fusium's layers into the graph."""

    def __init__(self, ops: Sequence[str], backends: Sequence[str], earlier: Any) -> None:
        self.ops, self.devices, self.earlier = ops, [backend.lower() for backend in backends], earlier

    def _earlier_passes(self) -> Sequence[Any]:
        return self.earlier if isinstance(self.earlier, (list, tuple)) else [self.earlier] if self.earlier else []

    def __call__(self, graph: Graph) -> None:
        from fusium.torch._fusion import Fusion  # noqa: PLC0415 (only those who compile should wait for Inductor)

        for earlier in self._earlier_passes():
            earlier(graph)
        if not config.cpp_wrapper:  # That code is to run without Python.
            tell_inductor()
            Fusion(graph, self.ops, self.devices).run()

    def uuid(self) -> Any:
        """Keeps this code apart from stock code in the caches on disk."""
        others = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._earlier_passes()]
        sources = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))
        return None if None in others else (get_hash_for_files(sources), self.ops, self.devices, *others)


def _forget_compiled_code(operators: Sequence[Any]) -> None:
    torch._dynamo.reset()
    for operator in operators:
        operator._dispatch_cache.clear()


@contextmanager
def compiling_for(ops: Sequence[str], backends: Sequence[str], operators: Sequence[Any]) -> Iterator[None]:
    """Has code compiled anew, for Fusium inside the block and for PyTorch after it."""
    fusion = _Pass(ops, backends, config.post_grad_custom_pre_pass)
    config.post_grad_custom_pre_pass = fusion
    _forget_compiled_code(operators)
    try:
        yield
    finally:
        if isinstance(config.post_grad_custom_pre_pass, _Pass):
            config.post_grad_custom_pre_pass = fusion.earlier
        _forget_compiled_code(operators)
