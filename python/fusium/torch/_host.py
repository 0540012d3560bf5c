"""What the native module needs of PyTorch."""

import torch
from torch import Tensor

from fusium._arrays import ELEMENTS, Shape


class TorchHost:
    """PyTorch's allocator and thread limit."""

    _dtypes = tuple(getattr(torch, name) for name in ELEMENTS.values())
    empty_like = staticmethod(torch.empty_like)
    threads = staticmethod(torch.get_num_threads)

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: int) -> Tensor:
        return like.new_empty_strided(shape, strides, dtype=self._dtypes[dtype])


TORCH = TorchHost()
