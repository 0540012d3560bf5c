"""What calls of the native module need of PyTorch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusium._arrays import ELEMENTS, Shape

Function = TypeVar("Function", bound=Callable[..., Any])

# Inductor's allocators, which do without the dispatcher.
_guards: Any = torch._C._dynamo.guards
_empty_on_cpu: Callable[..., Tensor] = _guards._empty_strided_cpu
_empty_on_current_gpu: Callable[..., Tensor] = _guards._empty_strided_cuda


class TorchHost:
    """PyTorch's allocator and thread limit."""

    _dtypes = tuple(getattr(torch, name) for name in ELEMENTS.values())
    threads = staticmethod(torch.get_num_threads)

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: int) -> Tensor:
        if like.is_cpu:
            return _empty_on_cpu(shape, strides, self._dtypes[dtype])
        if like.get_device() == torch._C._cuda_getDevice():
            return _empty_on_current_gpu(shape, strides, self._dtypes[dtype])
        return like.new_empty_strided(shape, strides, dtype=self._dtypes[dtype])


TORCH = TorchHost()


def unseen_by_dynamo(function: Function) -> Function:
    """Keeps torch.compile out of a function that PyTorch calls back after a graph break, at no cost to the calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
