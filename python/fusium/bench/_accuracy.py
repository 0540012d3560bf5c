"""Measures Fusium's errors beside PyTorch's. docs/operations.md gives the method."""

import functools
import itertools
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import fusium.torch
from fusium._errors import Error
from fusium.bench._pretrained import record
from fusium.bench._runner import choose_device
from fusium.bench._workloads import DTYPES, relative_error

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "attention": functools.partial(functional.scaled_dot_product_attention, is_causal=True),
    "linear": functional.linear,
    "convolution": functools.partial(functional.conv2d, padding=1),
}
_TYPES = "f32", "f16", "bf16"


def _results(operation: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the output and then the gradients, given the inputs and then the output's gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
    output = _OPERATIONS[operation](*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, tensors[-1])]


def _errors(results: Sequence[Tensor], exact: Sequence[Tensor]) -> tuple[float, float]:
    """Returns the output's, and the largest among the gradients. A NaN counts as the largest."""
    output, *gradients = map(relative_error, results, exact)
    return output, float(torch.tensor(gradients).max())


def _cells(operation: str, tensors: Sequence[Tensor]) -> list[str]:
    """Returns one for the output and one for the gradients."""
    exact = _results(operation, [tensor.double() for tensor in tensors])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        stock = _errors(_results(operation, tensors), exact)
        with fusium.torch.enabled(strict=True, force=True):
            ours = _errors(_results(operation, tensors), exact)
    return [f"{mine:.1e} / {theirs:.1e}".replace("e-0", "e-") for mine, theirs in zip(ours, stock, strict=True)]


def _load(path: Path) -> dict[str, list[Tensor]]:
    refusal = Error(f"{path} holds no activations; expected a file that --save wrote")
    try:
        activations = torch.load(path, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise refusal from error
    if not isinstance(activations, dict) or activations.keys() != _OPERATIONS.keys():
        raise refusal
    return activations


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def run(device_names: Sequence[str | None], save: Path | None, load: Path | None) -> int:
    """Is `fusium bench-accuracy`. Prints a Markdown table, with two columns for each device."""
    devices = dict(map(choose_device, device_names))
    pretrained = _load(load) if load else record()
    if save:
        with save.open("wb") as file:
            torch.save(pretrained, file)
    torch.manual_seed(0)
    random = {name: [torch.randn(tensor.shape) for tensor in tensors] for name, tensors in pretrained.items()}
    data = {"random": random, "pretrained": pretrained}
    columns = list(itertools.product(devices, data))

    print(f"Fusium's error / that of PyTorch {torch.__version__}, on {' and '.join(devices.values())}:\n")
    _print_row("Operation", "Type", *(f"{device}, {kind}" for device, kind in columns))
    _print_row(*["---"] * (2 + len(columns)))
    for operation, name in itertools.product(_OPERATIONS, _TYPES):
        cells = [
            _cells(operation, [tensor.to(device, DTYPES[name]) for tensor in data[kind][operation]])
            for device, kind in columns
        ]
        _print_row(operation, name, *(output for output, _ in cells))
        _print_row(f"{operation}'s gradients", name, *(gradients for _, gradients in cells))
    return 0
