"""Weights that are packed once."""

from typing import Any

from fusium import _lazy, _native
from fusium._arrays import is_torch
from fusium._errors import Error
from fusium._hosts import host_of


class Constant:
    """A weight that does not change, with the forms that engines have packed it into."""

    def __init__(self, weight: Any) -> None:
        if not is_torch(weight):
            host = host_of(weight)
            memory = host.lend("weight", weight)
            host.wait()
        elif weight.requires_grad:
            raise Error("'weight' requires a gradient, so it is trained and not constant; detach it first")
        else:
            memory = weight = _lazy.tensors.settled(weight)
        self.array = weight
        self.native = _native.Constant(memory)

    @property
    def packed_bytes(self) -> int:
        """The memory that the packed forms take."""
        return self.native.packed_bytes

    def __reduce__(self) -> tuple[type["Constant"], tuple[Any]]:
        return Constant, (self.array,)


def constant(weight: Any) -> Constant:
    """Promises that `weight` will not change, so that `linear` and `conv` pack it once rather than on every call."""
    return weight if isinstance(weight, Constant) else Constant(weight)
