import numpy as np
import pytest
import torch
from formulas import DTYPES, assert_accurate, attention, dequantized, logits, qkv, ragged_attention

import fusium

OPTIONS = {
    "boolean": lambda q: {"mask": torch.rand(2, 1, 50, 70, device=q.device) < 0.3},
    "additive": lambda q: {"mask": torch.randn(4, 70, 50, device=q.device, dtype=q.dtype).mT, "causal": True},
    "window": lambda q: {"window": (7, 2)},
    "open window": lambda q: {"window": (None, 3)},
    "sliding": lambda q: {"window": (9, None), "causal": "bottom_right"},
    "softcap": lambda q: {"softcap": 2.5},
    "alibi": lambda q: {"alibi": torch.rand(4, device=q.device), "causal": "bottom_right"},
    "sinks": lambda q: {"sinks": 5 + torch.randn(4, device=q.device)},
    "scale": lambda q: {"scale": torch.tensor(-0.25, device=q.device)},
}


def integers(values, device):
    return torch.tensor(values, device=device, dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_follows_its_formula(device, dtype, name):
    q, k, v = qkv(device, dtype)
    options = OPTIONS[name](q)
    o, lse = fusium.sdpa(q, k, v, **options, return_lse=True)
    assert_accurate(o, attention, q, k, v, **options)
    torch.testing.assert_close(
        lse, logits(q.double(), k.double(), **options).logsumexp(-1).float(), rtol=1e-5, atol=1e-4
    )


def test_numpy_takes_every_kind_of_array():
    q, k, v = qkv()
    options = OPTIONS["boolean"](q) | OPTIONS["sinks"](q) | OPTIONS["scale"](q) | {"kv_lengths": torch.tensor([9, 70])}
    expected = fusium.sdpa(q, fusium.quantize(k, "u4", 16), v, **options)
    arrays = {name: tensor.numpy() for name, tensor in options.items()}
    o = fusium.sdpa(q.numpy(), fusium.quantize(k.numpy(), "u4", 16), v.numpy(), **arrays)
    np.testing.assert_array_equal(o, expected)


@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
def test_what_lies_past_the_lengths_is_ignored(device, causal):
    q, k, v = qkv(device, torch.float16, batch=3)
    rows, keys = [50, 7, 20], [33, 70, 0]
    for b, length in enumerate(keys):
        k[b, :, length:] = v[b, :, length:] = torch.nan
    o = fusium.sdpa(
        q, k, v, causal=causal, q_lengths=integers(rows, device), kv_lengths=torch.tensor(keys, device=device)
    )
    assert_accurate(o, ragged_attention, q, k, v, q_lengths=rows, kv_lengths=keys, causal=causal)


def test_packed_sequences(device):
    def formula(q, k, v):
        pieces = zip(q.split([20, 0, 30], 1), k.split([21, 9, 40], 1), v.split([21, 9, 40], 1), strict=True)
        return torch.cat([attention(*piece, causal=True) for piece in pieces], 1)

    q, k, v = (tensor[0] for tensor in qkv(device, torch.bfloat16))
    offsets = {"q_offsets": integers([0, 20, 20, 50], device), "kv_offsets": integers([0, 21, 30, 70], device)}
    assert_accurate(fusium.sdpa(q, k, v, causal=True, **offsets), formula, q, k, v)


@pytest.mark.parametrize("q_len", [1, 50])
def test_a_paged_4_bit_cache_with_a_window_sinks_and_grouped_heads(device, q_len):
    q = qkv(device, torch.float16, q_len=q_len)[0]
    pools = [fusium.quantize(pool, "u4", 32) for pool in qkv(device, torch.float16, batch=12, kv_len=16)[1:]]
    table, lengths = torch.randperm(12, device=device).view(2, 6).int(), [90, 61]
    options = {"causal": "bottom_right", "window": (40, 0)} | OPTIONS["sinks"](q)
    o = fusium.sdpa(q, *pools, page_table=table, kv_lengths=integers(lengths, device), **options)

    def formula(q):
        k, v = (dequantized(pool)[table].transpose(1, 2).flatten(2, 3).to(q.dtype) for pool in pools)
        return ragged_attention(q, k, v, [q_len] * 2, lengths, **options)

    assert_accurate(o, formula, q)


@pytest.mark.parametrize(
    ("dtype", "group", "zero_points"),
    [("s8", "token", None), ("u8", "channel", "s32"), ("u4", 64, None), ("s4", "head", True), ("u8", 16, "u4")],
)
def test_one_quantized_side(device, dtype, group, zero_points):
    q, k, v = qkv(device, torch.bfloat16, q_len=3)
    keys, values = (fusium.quantize(x, dtype, group, zero_points=zero_points) for x in (k, v))
    assert_accurate(fusium.sdpa(q, keys, v), lambda q, v: attention(q, dequantized(keys).to(q.dtype), v), q, v)
    assert_accurate(fusium.sdpa(q, k, values), lambda q, k: attention(q, k, dequantized(values).to(q.dtype)), q, k)


def test_v_as_a_view_of_k(device):
    q, k, _ = qkv(device, torch.bfloat16, heads=16, kv_heads=1, q_len=1, size=576)
    # All have one shape and one set of strides, so a plan that took V for a part of K could be mistaken for theirs.
    for v in (k[..., :512], k[..., 64:], k.flip(2)[..., :512]):
        assert_accurate(fusium.sdpa(q, k, v), attention, q, k, v)


def test_a_graph_takes_the_same_options(device):
    q, k, v = qkv(device, torch.float16)
    arrays = OPTIONS["boolean"](q) | OPTIONS["scale"](q) | {"kv_lengths": integers([9, 70], device), "q": q, "v": v}
    settings = {"window": (30, None), "softcap": 9.0, "causal": "top_left", "invert_scale": True}
    keys = fusium.quantize(k, "u4", 32)
    graph = fusium.Graph()
    tensors = {name: graph.input(name, like=array) for name, array in arrays.items()}
    cache = graph.quantized_input("k", keys)
    o, _ = graph.sdpa(k=cache, **tensors, **settings)
    graph.output(o)
    result = torch.empty_like(q)
    graph.build(device).execute({tensors[name]: arrays[name] for name in arrays} | {cache: keys, o: result})
    assert torch.equal(result, fusium.sdpa(k=keys, **arrays, **settings))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("pieces", [1, 3, 35])
def test_merging_split_keys_gives_the_whole(device, dtype, pieces):
    q, k, v = qkv(device, dtype)
    mask = torch.ones(50, 70, dtype=torch.bool, device=device).tril(-1)  # Row 0 sees nothing, and most parts hide rows.
    splits = k.tensor_split(pieces, 2), v.tensor_split(pieces, 2), mask.tensor_split(pieces, 1)
    parts = [fusium.sdpa(q, k, v, mask=mask, return_lse=True) for k, v, mask in zip(*splits, strict=True)]
    o, lse = fusium.merge(*zip(*parts, strict=True))
    assert (o.dtype, o.stride()) == (dtype, q.stride())
    assert_accurate(o, attention, q, k, v, mask=mask)
    torch.testing.assert_close(lse, logits(q.double(), k.double(), mask=mask).logsumexp(-1).float())


def test_merge_takes_stacked_numpy_arrays_and_ignores_empty_parts():
    outputs = np.array([[[1], [np.nan], [np.nan], [1]], [[5], [2], [7], [1]]], "f4")
    lses = np.array([[0, -np.inf, -np.inf, np.nan], [np.log(3), -9e4, -np.inf, 0]], "f4")
    o, lse = fusium.merge(outputs, lses)
    np.testing.assert_allclose(o, [[4], [2], [0], [np.nan]], 1e-6)
    np.testing.assert_allclose(lse, [np.log(4), -9e4, -np.inf, np.nan], 1e-6)


@pytest.mark.parametrize("dynamic", [False, True])
def test_options_trace_under_torch_compile(dynamic):
    def function(q, k, v, mask, scale, table, offsets):
        masked = fusium.sdpa(q, k, v, mask=mask, scale=scale, window=(9, None), softcap=3.0, return_lse=True)
        pool = fusium.quantize(k[:, :, :16], "u4", 32)
        paged = fusium.sdpa(q[:1], pool, pool, page_table=table)
        packed = fusium.sdpa(q[0], k[0], v[0], q_offsets=offsets, kv_offsets=offsets)
        plain = fusium.sdpa(q, k, k[..., :64], return_lse=True)
        return fusium.merge([masked[0], plain[0]], [masked[1], plain[1]]), paged + 1, packed + 1

    inputs = (
        *qkv(),
        torch.rand(50, 70) < 0.5,
        torch.tensor([0.1]),
        integers([[0], [1], [0]], "cpu"),
        torch.tensor([0, 9, 50]),
    )
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": True, "kv_lengths": torch.tensor([1, 2])}, "True beside kv_lengths; expected 'bottom_right'"),
        ({"causal": True, "page_table": torch.zeros(2, 1).int()}, "True beside page_table"),
        ({"window": 5}, r"window is 5; expected \(left, right\)"),
        ({"window": (-1, 0)}, r"window is \(-1, 0\)"),
        ({"softcap": 0}, "softcap is 0"),
        ({"softcap": "1"}, "softcap is a str"),
        ({"scale": torch.ones(2)}, "'scale' .* expected one element"),
        ({"mask": torch.ones(50, 70).half()}, "'mask', the mask, is f16; expected one of boolean, f32"),
        ({"mask": torch.ones(50, 71)}, r"'mask' \(50, 71\), the mask, does not broadcast"),
        ({"alibi": torch.ones(4, requires_grad=True)}, "'alibi' needs a gradient"),
        ({"kv_lengths": [1, 2]}, "'kv_lengths' is a list"),
        ({"kv_lengths": torch.ones(2)}, "'kv_lengths', the lengths, is f32; expected one of s32, s64"),
        ({"page_table": torch.zeros(2, 1).int()}, "power of two"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(fusium.Error, match=message):
        fusium.sdpa(*qkv(), **options)


@pytest.mark.parametrize(
    ("outputs", "lses", "message"),
    [
        ([], [], "0 outputs and 0 lses"),
        ([torch.ones(2, 3)] * 2, [torch.ones(2)], "2 outputs and 1 lses"),
        ([torch.ones(2, 3), torch.ones(2, 4)], [torch.ones(2)] * 2, r"'outputs\[1\]' \(2, 4\)"),
        ([torch.ones(2, 3)], [torch.ones(2).half()], r"'lses\[0\]' \(2\) is f16; expected \(2\) in f32"),
    ],
)
def test_bad_parts_are_named(outputs, lses, message):
    with pytest.raises(fusium.Error, match=message):
        fusium.merge(outputs, lses)
