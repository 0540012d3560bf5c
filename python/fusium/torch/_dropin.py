"""Takes over PyTorch's operators, and gives them back."""

import functools
import logging
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from fusium._errors import Error
from fusium.torch import _attention, _attention_overrideable, _convolution, _linear, _mkldnn, _multi_head
from fusium.torch._routes import DECOMPOSED, takes_keys

_BACKENDS = ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",)
_ROUTES = {
    "sdpa": (_attention.ROUTE, *_attention_overrideable.ROUTES, _multi_head.ROUTE),
    "linear": (*_linear.ROUTES, *_mkldnn.LINEAR_ROUTES),
    "conv": (*_convolution.ROUTES, *_mkldnn.CONV_ROUTES),
}


@dataclass(frozen=True)
class _Choice:
    ops: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    strict: bool = False


@dataclass
class _State:
    choice: _Choice = _Choice()
    undo: ExitStack = field(default_factory=ExitStack)
    restored: dict[object, _Choice] = field(default_factory=dict)
    """What each open block will restore, oldest first."""


_state = _State()
_lock = threading.RLock()
_recent_kernels: deque[object] = deque(maxlen=4096)
"""PyTorch would free a kernel on `disable`, while another thread that has chosen it still waits for the GIL."""


@functools.cache
def _say_once(device: str) -> None:
    logging.getLogger("fusium").warning(
        "Fusium has not been timed on %s, so PyTorch keeps that device; enable(force=True) takes it over.", device
    )


def _timed_backends() -> tuple[str, ...]:
    """Returns those of "CPU" and "CUDA" on which Fusium is known to be the faster."""
    capability = torch.backends.cpu.get_cpu_capability()
    untimed = {} if capability in ("AVX2", "AVX512") else {"CPU": f"a CPU without AVX2 ({capability})"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if torch.cuda.get_device_capability(index) != (9, 0) or torch.version.hip:
            untimed["CUDA"] = torch.cuda.get_device_name(index)
    for device in untimed.values():
        _say_once(device)
    return tuple(backend for backend in _BACKENDS if backend not in untimed)


def _install(choice: _Choice) -> None:
    if choice == _state.choice:
        return
    _state.undo.close()
    _state.choice = choice
    if not (choice.ops and choice.backends):
        return
    from fusium.torch._compiler import compiling_for  # noqa: PLC0415 (it takes a second to import)

    routes = [route for name in choice.ops for route in _ROUTES[name]]
    # All the stock kernels are looked up before any is replaced.
    kernels = {
        (route.operator, key): kernel
        for route in routes
        for backend in choice.backends
        for key, kernel in route.kernels(backend, choice.strict).items()
    }
    _state.undo.enter_context(compiling_for(choice.ops, choice.backends, [route.operator for route in routes]))
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "mkldnn")}
    # It goes last. PyTorch would not restore AutogradNestedTensor while a kernel for nested tensors is still there.
    outer = torch.library.Library("aten", "IMPL")
    for library in (outer, *libraries.values()):
        _state.undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (operator, key), kernel in kernels.items():
            library = outer if key in DECOMPOSED else libraries[operator.namespace]
            library.impl(operator, kernel, key, with_keyset=takes_keys(key), allow_override=True)
            _recent_kernels.append(torch.library.get_kernel(operator, torch._C._dispatch_key_parse(key)))


def enable(ops: Iterable[str] | None = None, *, strict: bool = False, force: bool = False) -> None:
    """Has Fusium serve PyTorch's calls, in the whole process.

    Args:
        ops: Some of "sdpa", "linear" and "conv"; by default all of them.
        strict: Raise `fusium.Error`, with the reason, where a call would go back to PyTorch.
        force: Also take over GPUs other than Hopper and CPUs without AVX2, on which Fusium has not been timed.
    """
    names = tuple(_ROUTES if ops is None else dict.fromkeys([ops] if isinstance(ops, str) else ops))
    for name in names:
        if name not in _ROUTES:
            raise Error(f"there is no operation {name!r}; expected one of {', '.join(_ROUTES)}")
    with _lock:
        _install(_Choice(names, _BACKENDS if force else _timed_backends(), strict))


def disable() -> None:
    """Gives PyTorch its operators back."""
    with _lock:
        _install(_Choice())


@contextmanager
def enabled(ops: Iterable[str] | None = None, *, strict: bool = False, force: bool = False) -> Iterator[None]:
    """Does `enable` for the length of a block, and then restores what was in force."""
    block = object()
    with _lock:
        before = _state.choice
        enable(ops, strict=strict, force=force)
        _state.restored[block] = before
    try:
        yield
    finally:
        with _lock:
            blocks = list(_state.restored)
            before = _state.restored.pop(block)
            if block is blocks[-1]:
                _install(before)
            else:  # Another thread or task has opened a block since, which restores in place of this one.
                _state.restored[blocks[blocks.index(block) + 1]] = before
