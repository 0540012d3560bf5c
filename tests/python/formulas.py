"""The operations' plain formulas in PyTorch, and the accuracy rule."""

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def scores(q, k, causal=False, scale=None):
    if q.dim() > 2 and k.dim() > 2 and q.shape[-3] > k.shape[-3]:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    result = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if not causal:
        return result
    rows, keys = result.shape[-2:]
    visible = torch.ones(rows, keys, dtype=torch.bool, device=q.device).tril(
        keys - rows if causal == "bottom_right" else 0
    )
    return result.masked_fill(~visible, -torch.inf)


def attention(q, k, v, **options):
    weights = scores(q, k, **options).softmax(-1).nan_to_num()
    if v.dim() > 2 and weights.shape[-3] > v.shape[-3]:
        v = v.repeat_interleave(weights.shape[-3] // v.shape[-3], -3)
    return weights @ v


def relative_error(result, exact):
    return float((result.double() - exact).norm() / exact.norm().clamp_min(1e-300))


def assert_accurate(result, formula, *inputs, **options):
    """Holds a result to twice the error of the formula in the inputs' type, or to 3e-6."""
    exact = formula(*(tensor.double() for tensor in inputs), **options)
    assert result.shape == exact.shape
    limit = max(2 * relative_error(formula(*inputs, **options), exact), 3e-6)
    assert relative_error(result, exact) <= limit
