"""Has Inductor's code call an operator's function itself. The dispatcher would take as long as a small layer."""

import functools
from collections.abc import Callable
from typing import Any

_OPERATORS: list[Any] = []


def call_directly(operator: Any, function: Callable[..., Any]) -> None:
    """The function takes plain tensors in any strides. Code from Inductor's cache finds it on the operator."""
    operator.direct = function
    _OPERATORS.append(operator)


@functools.cache
def tell_inductor() -> None:
    from torch._inductor import ir, lowering  # noqa: PLC0415 (only those who compile should wait for Inductor)
    from torch._inductor.virtualized import V  # noqa: PLC0415

    def lower(operator: Any, *arguments: Any) -> Any:
        first = len(V.graph.operations)
        result = lowering.fallback_handler(operator, add_to_fallback_set=False)(*arguments)
        for operation in V.graph.operations[first:]:
            if isinstance(operation, ir.FallbackKernel) and operation.op_overload is operator:
                operation.python_kernel_name = f"torch.ops.{operator}.direct"
        return result

    for operator in _OPERATORS:
        lowering.register_lowering(operator, type_promotion_kind=None)(functools.partial(lower, operator))
