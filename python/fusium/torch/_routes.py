"""How a call gets from PyTorch's dispatcher to Fusium, and back if it is refused."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

from fusium._errors import Error
from fusium.torch._host import unseen_by_dynamo
from fusium.torch._stats import count_hand_back

Kernel = Callable[..., Any]
DENSE = "CPU", "CUDA"
NESTED = "NestedTensorCPU", "NestedTensorCUDA"
DECOMPOSED = "AutogradNestedTensor", "FuncTorchVmapMode"
"""Where PyTorch takes a composite operator apart, whatever the device, before the other keys are reached."""


def takes_keys(key: str) -> bool:
    """Says whether a kernel at this key takes the dispatch keys first. Where dispatching ends, they only cost time."""
    return key.removeprefix("Mkldnn") not in DENSE


@dataclass(frozen=True)
class Route:
    """One operator. Its functions take the operator's arguments, and raise Error to leave the call to PyTorch."""

    operator: Any
    serve: Kernel
    """Gets plain memory, below autograd."""
    follow: Kernel | None = None
    """Gets plain tensors in place of autograd. Without it, PyTorch's own derivative is used."""
    trace: Kernel | None = None
    """Gets the tensors that torch.compile traces with."""
    stock: tuple[str, ...] = DENSE
    """The dispatch keys, of those that are taken over, at which PyTorch can run the operator itself."""

    def kernels(self, backend: str, strict: bool) -> dict[str, Kernel]:
        """Returns what to register for "CPU" or "CUDA", by dispatch key. See `takes_keys`."""
        kernels = {backend: self._or_stock(self.serve, backend, strict)}
        others = {
            f"Mkldnn{backend}": self.serve,
            f"NestedTensor{backend}": self._refuse_nested,
            "AutogradNestedTensor": self._refuse_nested,
            "FuncTorchVmapMode": self._refuse_vmap,
        }
        for key, serve in others.items():
            if key in self.stock:
                kernels[key] = self._or_stock(serve, key, strict)
        if self.follow is not None:
            kernels[f"Autograd{backend}"] = self._at_autograd(self.follow, backend, strict)
        return {key: unseen_by_dynamo(kernel) for key, kernel in kernels.items()}

    def _refuse_nested(self, *_args: Any, **_kwargs: Any) -> None:
        raise Error(f"{self.operator._opname}: it has a nested tensor", "unsupported")

    def _refuse_vmap(self, *_args: Any, **_kwargs: Any) -> None:
        raise Error(f"{self.operator._opname}: it is under vmap", "unsupported")

    def _stock_kernel(self, name: str) -> Kernel:
        key = torch._C._dispatch_key_parse(name)
        if self.operator._can_decompose() and not self.operator.has_kernel_for_dispatch_key(key):
            return lambda _keys, *args, **kwargs: self.operator.decompose(*args, **kwargs)
        return torch.library.get_kernel(self.operator, key).call_boxed

    def _or_stock(self, serve: Kernel, key: str, strict: bool) -> Kernel:
        stock = self._stock_kernel(key) if key in self.stock and not strict else None
        if stock is not None and not takes_keys(key):
            stock = functools.partial(stock, DispatchKeySet(torch._C._dispatch_key_parse(key)))

        def kernel(*args: Any, **kwargs: Any) -> Any:
            try:
                return serve(*args, **kwargs)
            except Error as reason:
                if stock is None or isinstance(reason, MisuseError):
                    raise
                count_hand_back(reason)
            return stock(*args, **kwargs)

        return kernel

    def _at_autograd(self, follow: Kernel, backend: str, strict: bool) -> Kernel:
        key = f"Autograd{backend}"
        # Any further key means a subclass, a mode, a transform, or a tensor that is not strided memory.
        plain = DispatchKeySet(getattr(DispatchKey, backend)).add(getattr(DispatchKey, key)).raw_repr()
        stock = self._stock_kernel(key)
        last_chance = self.operator._can_decompose()  # Otherwise the call comes again, below autograd.

        def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            try:
                if keys.raw_repr() == plain:
                    return follow(*args, **kwargs)
                if not any(map(is_fake, args)):
                    name = self.operator._opname
                    raise Error(f"{name}: it is under a mode, or has a tensor that is not plain memory", "unsupported")
                if self.trace is not None and _being_compiled(args):
                    return self.trace(*args, **kwargs)
            except Error as reason:
                if last_chance and strict:
                    raise
                if last_chance:
                    count_hand_back(reason)
            return stock(keys, *args, **kwargs)

        return kernel


class MisuseError(Error):
    """Reaches the caller, since it says more than PyTorch's error would."""


def _being_compiled(arguments: tuple[Any, ...]) -> bool:
    """Says whether torch.compile is tracing a call on ordinary tensors. An exported program has to stand alone."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    return (
        CompileContext.try_get() is not None
        and not torch.compiler.is_exporting()
        and not torch._C._are_functorch_transforms_active()
        and all(type(tensor) in (FakeTensor, FunctionalTensor) and tensor.layout == torch.strided for tensor in tensors)
    )
