"""The operations' plain formulas in PyTorch, and the accuracy rule."""

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def scores(q, k, causal=False, scale=None, mask=None, window=(None, None), softcap=None, alibi=None):
    if q.dim() > 2 and k.dim() > 2 and q.shape[-3] > k.shape[-3]:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    result = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    rows, keys = (torch.arange(size, device=q.device) for size in result.shape[-2:])
    ahead = keys - rows[:, None] - (len(keys) - len(rows) if causal == "bottom_right" else 0)
    if softcap is not None:
        result = softcap * torch.tanh(result / softcap)
    if alibi is not None:
        result = result - (alibi[..., None, None].double() * ahead.abs()).to(q.dtype)
    if mask is not None:
        result = result.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else (result + mask).to(q.dtype)
    left, right = window[0], 0 if causal else window[1]
    if left is not None:
        result = result.masked_fill(ahead < -left, -torch.inf)
    return result if right is None else result.masked_fill(ahead > right, -torch.inf)


def logits(q, k, sinks=None, **options):
    """The scores, and then any sink."""
    result = scores(q, k, **options)
    if sinks is None:
        return result
    return torch.cat((result, sinks[..., None, None].to(q.dtype).expand(*result.shape[:-1], 1)), -1)


def attention(q, k, v, **options):
    weights = logits(q, k, **options).softmax(-1).nan_to_num()[..., : k.shape[-2]]
    if v.dim() > 2 and weights.shape[-3] > v.shape[-3]:
        v = v.repeat_interleave(weights.shape[-3] // v.shape[-3], -3)
    return weights @ v


def ragged_attention(q, k, v, q_lengths, kv_lengths, **options):
    """Each batch entry alone, on its first tokens."""
    result = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for b, (rows, keys) in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        result[b, :, :rows] = attention(q[b, :, :rows], k[b, :, :keys], v[b, :, :keys], **options)
    return result


def dequantized(cache):
    """In f64, from the documented layout. Its zero points' type must be stated."""

    def integers(array, dtype):
        if dtype not in ("u4", "s4"):
            return array.double()
        nibbles = torch.stack((array % 16, array // 16), -1).flatten(-2).double()
        return nibbles - 16 * (nibbles > 7) if dtype == "s4" else nibbles

    groups = cache.scales.shape[-1]
    values = integers(cache.data, cache.dtype).unflatten(-1, (groups, -1))
    if cache.zero_points is not None:
        values = values - integers(cache.zero_points, cache.zero_point_dtype)[..., :groups, None]
    return (values * cache.scales.double()[..., None]).flatten(-2)


def qkv(device="cpu", dtype=torch.float32, *, batch=2, heads=4, kv_heads=2, q_len=50, kv_len=70, size=64):
    """Inputs whose scores are peaked."""

    def tensor(count, length):
        return torch.randn(batch, length, count, size, device=device, dtype=dtype).transpose(1, 2)

    return 3 * tensor(heads, q_len), tensor(kv_heads, kv_len), tensor(kv_heads, kv_len)


def relative_error(result, exact):
    return float((result.double() - exact).norm() / exact.norm().clamp_min(1e-300))


def assert_accurate(result, formula, *inputs, **options):
    """Holds a result to twice the error of the formula in the inputs' type, or to 3e-6."""
    exact = formula(*(tensor.double() for tensor in inputs), **options)
    assert result.shape == exact.shape
    limit = max(2 * relative_error(formula(*inputs, **options), exact), 3e-6)
    assert relative_error(result, exact) <= limit
