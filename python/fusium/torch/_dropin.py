"""Takes over PyTorch's operators, and counts what is served and what is handed back."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from fusium._errors import Error
from fusium.torch import _attention

_OPERATIONS = {"sdpa": _attention}


@dataclass
class Stats:
    """Counts of calls since the process began, or since `reset_stats`."""

    served: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By operation and engine."""
    handed_back: Counter[str] = field(default_factory=Counter)
    """By reason."""


@dataclass
class _State:
    ops: tuple[str, ...] = ()
    strict: bool = False
    library: torch.library.Library | None = None


_state = _State()
_stats = Stats()


def _plain_key_sets() -> frozenset[int]:
    """Returns the dispatch keys of calls on ordinary dense tensors, with no mode or transform in the way."""
    sets = set()
    for backend, autograd in ((DispatchKey.CPU, DispatchKey.AutogradCPU), (DispatchKey.CUDA, DispatchKey.AutogradCUDA)):
        sets |= {DispatchKeySet(backend).raw_repr(), DispatchKeySet(backend).add(autograd).raw_repr()}
    return frozenset(sets)


def _kernel(name: str, strict: bool) -> Callable[..., Any]:
    serve, operator = _OPERATIONS[name].serve, _OPERATIONS[name].OPERATOR
    plain = _plain_key_sets()
    served = _stats.served

    def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        try:
            if keys.raw_repr() not in plain:
                raise Error(f"{name}: it is being traced, or has a tensor that is not plain memory", "unsupported")
            result, engine = serve(*args, **kwargs)
        except Error as error:
            if strict:
                raise
            # Without its sizes, a reason is one of few.
            _stats.handed_back[re.sub(r"\b\d+\b", "N", str(error))] += 1
        else:
            served[name, engine] += 1
            return result
        return operator.decompose(*args, **kwargs)

    return kernel


def _install(ops: tuple[str, ...], strict: bool) -> None:
    if _state.library is not None:
        _state.library._destroy()
    _state.ops, _state.strict, _state.library = ops, strict, None
    if not ops:
        return
    _state.library = torch.library.Library("aten", "IMPL")
    for name in ops:
        # The autograd keys alone would miss inference mode, and the backends' alone would lose the gradient.
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            _state.library.impl(_OPERATIONS[name].OPERATOR, _kernel(name, strict), key, with_keyset=True)


def enable(ops: Iterable[str] | None = None, *, strict: bool = False) -> None:
    """Has Fusium serve PyTorch's calls, in the whole process.

    Args:
        ops: The operations to take over; by default all of them.
        strict: Raise `fusium.Error`, with the reason, where a call would go back to PyTorch.
    """
    names = tuple(_OPERATIONS if ops is None else dict.fromkeys([ops] if isinstance(ops, str) else ops))
    for name in names:
        if name not in _OPERATIONS:
            raise Error(f"there is no operation {name!r}; expected one of {', '.join(_OPERATIONS)}")
    _install(names, strict)


def disable() -> None:
    """Gives PyTorch its operators back."""
    _install((), strict=False)


@contextmanager
def enabled(ops: Iterable[str] | None = None, *, strict: bool = False) -> Iterator[None]:
    """Does `enable` for the length of a block, and then restores what was in force."""
    restore = functools.partial(_install, _state.ops, _state.strict)
    enable(ops, strict=strict)
    try:
        yield
    finally:
        restore()


def stats() -> Stats:
    """Returns a copy of the counts."""
    return Stats(_stats.served.copy(), _stats.handed_back.copy())


def reset_stats() -> None:
    """Sets the counts to zero."""
    _stats.served.clear()
    _stats.handed_back.clear()
