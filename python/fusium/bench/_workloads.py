"""What a case of a workload file becomes in the benchmark."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}

Inputs = tuple[torch.Tensor, ...]
Call = Callable[[], Any]
Contender = Callable[[Inputs], Call]
"""Does what is outside the time, and returns the call to time, whose result is the output."""
Check = Callable[[Any], tuple[float, float]]
"""Returns the relative error of an output, and the most that the accuracy rule allows."""


class Benchmark(Protocol):
    """A case made runnable on one device."""

    def make_inputs(self) -> Inputs:
        """Returns a fresh set of random operands."""

    def fusium(self, inputs: Inputs) -> Call:
        """Is the contender that the others are compared with."""

    def peers(self) -> dict[str, Contender]:
        """Returns the other contenders, by name."""

    def stock(self, inputs: Inputs) -> Call:
        """Is what an unmodified model calls, and so what the drop-in serves."""

    def checker(self, inputs: Inputs) -> Check:
        """Works out what a sample of the output should be."""


def relative_error(output: torch.Tensor, exact: torch.Tensor) -> float:
    """Is in the L2 norm."""
    return float((output.double() - exact).norm() / exact.norm())


def error_and_limit(output: torch.Tensor, plain: torch.Tensor, exact: torch.Tensor) -> tuple[float, float]:
    """Applies the accuracy rule, given the plain formula's result in the case's type and in f64."""
    return relative_error(output, exact), max(2 * relative_error(plain, exact), 3e-6)


def check_gradients(plain: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> Check:
    """Returns the check of a list of tensors, which gives the worst one's figures."""

    def check(gradients: Sequence[torch.Tensor]) -> tuple[float, float]:
        errors = [error_and_limit(*three) for three in zip(gradients, plain, exact, strict=True)]
        return max(errors, key=lambda pair: (not pair[0] <= pair[1], pair[0] / pair[1]))  # NaN is the worst.

    return check
