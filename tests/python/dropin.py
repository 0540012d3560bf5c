"""What the drop-in's tests share."""

from collections import Counter

import torch

import fusium.torch


def served():
    """Returns the number of calls of each operation."""
    counts = Counter()
    for (operation, _), count in fusium.torch.stats().served.items():
        counts[operation] += count
    return counts


def assert_like_stock(call, *, strict=True, tolerance=1e-4, strides=True):
    """Compares the values, types and strides of what the call returns with and without the drop-in."""
    torch.manual_seed(1)
    expected = call()
    torch.manual_seed(1)
    with fusium.torch.enabled(strict=strict):
        results = call()
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance, check_stride=strides)


def with_gradients(result, *inputs):
    return result, *torch.autograd.grad(result.sin().sum(), [x for x in inputs if x.requires_grad])
