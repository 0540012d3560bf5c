"""What the native module needs of PyTorch."""

import torch
from torch import Tensor

from fusium._arrays import Shape


class TorchHost:
    """PyTorch's allocator and thread limit."""

    _dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: int) -> Tensor:
        return like.new_empty_strided(shape, strides, dtype=self._dtypes[dtype])

    def threads(self) -> int:
        return torch.get_num_threads()


TORCH = TorchHost()
