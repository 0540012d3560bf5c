import dataclasses

import numpy as np
import pytest
import torch
from formulas import assert_accurate, attention, dequantized, qkv, ragged_attention

import fusium

GROUPS = {3: (2, 3, 9, 32), 32: (2, 3, 9, 3), "token": (2, 3, 9, 1), "channel": (1, 3, 1, 96), "head": (1, 3, 1, 1)}
GROUPS["tensor"] = (1, 1, 1, 1)


def half_a_step(cache):
    """With room for the rounding of f32, on up to 255 steps."""
    return cache.scales.double().repeat_interleave(cache.shape[-1] // cache.scales.shape[-1], -1) * (0.5 + 1e-4)


def assert_same(a, b):
    torch.testing.assert_close(a.parts, b.parts, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("dtype", ["s8", "u8", "s4", "u4"])
def test_quantize_is_within_half_of_the_least_step(device, dtype, group):
    x = (torch.randn(2, 9, 3, 96, device=device) * torch.rand(3, 1, device=device) + 0.2).half().transpose(1, 2)
    cache = fusium.quantize(x, dtype, group)
    assert (cache.shape, cache.scales.shape, cache.scales.dtype) == (x.shape, GROUPS[group], x.dtype)
    assert (cache.zero_points is None) == dtype.startswith("s")
    assert ((dequantized(cache) - x).abs() <= half_a_step(cache)).all()
    assert torch.equal(cache.dequantize(), dequantized(cache).float())

    shared = [d for d in range(3) if GROUPS[group][d] == 1] + [4]
    groups = x.double().unflatten(-1, (GROUPS[group][-1], -1))
    high, low = groups.amax(shared).clamp(min=0), groups.amin(shared).clamp(max=0)
    count = 2 ** int(dtype[1])
    least = (high - low) / (count - 1) if dtype[0] == "u" else torch.maximum(high / (count / 2 - 1), -2 * low / count)
    torch.testing.assert_close(cache.scales.double().flatten(), least.flatten(), rtol=2**-10, atol=2**-24)


@pytest.mark.parametrize("zero_points", [False, "s4", "u4", "s8", "u8", "s32"])
@pytest.mark.parametrize(("dtype", "scale_dtype"), [("s4", "bf16"), ("s8", "f16"), ("u8", "f32")])
def test_every_type_of_scale_and_zero_point(device, dtype, scale_dtype, zero_points):
    x = torch.randn(5, 7, 48, device=device) + 3 * torch.randn(7, 1, device=device)
    x = x.abs() if dtype == "u8" and not zero_points else x
    cache = fusium.quantize(x, dtype, 16, scale_dtype=scale_dtype, zero_points=zero_points)
    assert ((dequantized(cache) - x).abs() <= half_a_step(cache)).all()
    assert torch.equal(cache.dequantize(), dequantized(cache).float())
    if zero_points not in ("s4", "u4") or zero_points[0] == dtype[0]:  # Their type need not be stated.
        assert torch.equal(dataclasses.replace(cache, zero_point_dtype=None).dequantize(), cache.dequantize())


def test_the_bytes_are_as_documented():
    cache = fusium.quantize(np.array([[0, 1, 2, 15, -2, 0, 8, 28, -15, 0, 0, -1]], "f2"), "u4", group=4)
    assert cache.data.tobytes() == bytes.fromhex("10f2 10f5 f0ef")
    assert (cache.scales.tolist(), cache.zero_points.tobytes()) == ([[1, 2, 1]], bytes.fromhex("100f"))
    plain = fusium.Quantized(cache.data, cache.scales, cache.zero_points, "u4", 4)
    assert plain.dequantize().tolist() == [[0, 1, 2, 15, -2, 0, 8, 28, -15, 0, 0, -1]]


def test_zeros_constants_extremes_and_nan(device):
    rows = [[0, 0], [7.5, 7.5], [-7.5, -7.5], [1e-9, 0], [3e38, -3e38], [torch.nan, 1], [-torch.inf, 1]]
    x = torch.tensor(rows, device=device).repeat(1, 8)
    for scale_dtype in ("f32", "f16"):
        cache = fusium.quantize(x, "u4", scale_dtype=scale_dtype)
        values = dequantized(cache)
        assert torch.equal(values[:3], x[:3].double())
        assert ((values - x).abs() <= half_a_step(cache))[: 5 if scale_dtype == "f32" else 4].all()
        assert values[5:].isnan().all()
    assert values[4, :2].tolist() == [0, -15 * 65504]  # An f16 scale saturates.


def test_store_writes_only_the_tokens_that_have_a_place(device):
    cache, new = torch.zeros(4, 2, 6, 8, device=device).half(), torch.randn(4, 3, 2, 8, device=device).transpose(1, 2)
    expected, version = cache.clone(), cache._version
    fusium.store(cache, new, torch.tensor([1, 4, -1, 1 << 40], device=device))
    expected[0, :, 1:4], expected[1, :, 4:] = new[0], new[1, :, :2]
    assert torch.equal(cache, expected)
    assert cache._version > version

    fusium.store(cache[2:], new[2:], torch.tensor([[5, -1, 0], [6, 2, -9]], device=device).int())
    expected[2, :, 5], expected[2, :, 0], expected[3, :, 2] = new[2, :, 0], new[2, :, 2], new[3, :, 1]
    assert torch.equal(cache, expected)


def test_storing_into_pages_equals_quantizing_them(device):
    new = torch.randn(2, 3, 9, 96, device=device).bfloat16()
    pool = torch.randn(5, 3, 4, 96, device=device).bfloat16()
    cache = fusium.quantize(pool, "u4", 32)
    table = torch.tensor([[3, 0, 5], [-1, 4, 1]], device=device).int()
    fusium.store(cache, new, torch.tensor([1, 2], device=device), table)
    pool[3, :, 1:], pool[0], pool[4], pool[1, :, :3] = new[0, :, :3], new[0, :, 3:7], new[1, :, 2:6], new[1, :, 6:]
    assert_same(cache, fusium.quantize(pool, "u4", 32))


@pytest.mark.parametrize("group", ["channel", "head", "tensor"])
def test_shared_scales_are_kept_and_saturate(device, group):
    cache = fusium.quantize(torch.randn(2, 3, 9, 32, device=device), "u8", group)
    scales, zero_points = cache.scales.clone(), cache.zero_points.clone()
    new = 4 * torch.randn(2, 3, 9, 32, device=device)
    fusium.store(cache, new, torch.tensor(0, device=device))
    assert torch.equal(cache.data, ((new * scales.reciprocal()).round() + zero_points).clamp(0, 255).byte())
    assert_same(cache, dataclasses.replace(cache, scales=scales, zero_points=zero_points))


def test_numpy_caches_are_written_in_place_or_refused():
    new, positions = np.random.default_rng(0).standard_normal((1, 2, 4, 8), "f4"), np.array([0])
    cache = fusium.quantize(np.zeros_like(new), "s4")
    fusium.store(cache, new, positions)
    np.testing.assert_equal(cache.parts, fusium.quantize(new, "s4").parts)
    with pytest.raises(fusium.Error, match="'cache' is reversed"):
        fusium.store(np.zeros_like(new)[:, ::-1], new, positions)
    cache.scales.flags.writeable = False
    with pytest.raises(fusium.Error, match=r"'cache\.scales' is read-only"):
        fusium.store(cache, 0 * new, positions)
    np.testing.assert_equal(cache.parts, fusium.quantize(new, "s4").parts)


def test_a_graph_stores_quantizes_attends_and_merges(device):
    q, k, v = qkv(device, torch.float16, q_len=2)
    arrays = [q, v, k[:, :, :2].clone(), torch.tensor([5, 68], device=device)]
    keys = fusium.quantize(k, "s8")
    graph = fusium.Graph()
    tensors = [graph.input(name, like=array) for name, array in zip(("q", "v", "new", "at"), arrays, strict=True)]
    cache, values = graph.quantized_input("k", keys), graph.quantize(tensors[1], "u4", "token")
    before = graph.sdpa(tensors[0], cache, values)
    graph.store(cache, *tensors[2:])
    o, _ = graph.merge(*zip(before, graph.sdpa(tensors[0], cache, values), strict=True))
    graph.output(o)
    graph.output(values)
    result, stored, old = torch.empty_like(q), fusium.quantize(0 * v, "u4"), dequantized(keys)
    graph.build(device).execute(dict(zip(tensors, arrays, strict=True)) | {cache: keys, values: stored, o: result})

    assert_same(stored, fusium.quantize(v, "u4"))
    assert torch.equal(keys.data[1, :, 68:], keys.data[1, :, :2])
    both = torch.cat((old, dequantized(keys)), 2), dequantized(stored).repeat(1, 1, 2, 1)
    assert_accurate(result, lambda q: attention(q, *(x.to(q.dtype) for x in both)), q)


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_a_decoding_step_traces_under_torch_compile(backend, dynamic):
    def step(q, new, keys, values, lengths):
        fusium.store(keys, new, lengths)
        fusium.store(values, new, lengths)
        return fusium.sdpa(q, keys, values, kv_lengths=lengths), [
            fusium.quantize(new, "u4", g).parts for g in GROUPS if g != 3
        ]

    q, k, v = qkv(q_len=1)
    results = []
    for function in (step, torch.compile(step, fullgraph=True, dynamic=dynamic, backend=backend)):
        keys, values = fusium.quantize(k, "u4", 32), v.clone()
        results.append((function(q, q[:, :2], keys, values, torch.tensor([[3], [69]])[:, 0]), keys.parts, values))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_one_cuda_graph_serves_a_growing_cache():
    q, k, v = qkv("cuda", torch.float16, q_len=1, kv_len=1)
    pools = [fusium.quantize(q.new_full((80, 2, 16, 64), torch.nan), "u4", 32) for _ in range(2)]
    table = torch.randperm(80, device="cuda").view(2, 40).int()
    prompts = qkv("cuda", torch.float16, kv_len=500)[1:]
    lengths = torch.tensor([500, 3], device="cuda").int()
    for pool, prompt in zip(pools, prompts, strict=True):
        fusium.store(pool, prompt, 0 * lengths, table)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fusium.store(pools[0], k, lengths, table)
        fusium.store(pools[1], v, lengths, table)
        o = fusium.sdpa(q, *pools, kv_lengths=lengths.add_(1), page_table=table)
    for step in range(1, 21):
        for tensor in (q, k, v):
            tensor.normal_()
        graph.replay()
        caches = [dequantized(pool)[table].transpose(1, 2).flatten(2, 3) for pool in pools]
        assert torch.equal(caches[1][0, :, 499 + step], dequantized(fusium.quantize(v, "u4", 32))[0, :, 0])
        assert_accurate(
            o,
            lambda q, caches, keys: ragged_attention(q, *(cache.to(q.dtype) for cache in caches), [1, 1], keys),
            q,
            caches=caches,
            keys=[500 + step, 3 + step],
        )


@pytest.mark.gpu
@pytest.mark.parametrize("group", [32, "token", "channel", "tensor"])
def test_the_gpu_writes_the_same_bytes_as_the_cpu(group):
    x = torch.randn(3, 8, 3001, 128).bfloat16()
    on_gpu = fusium.quantize(x.cuda(), "u4", group)
    torch.testing.assert_close(
        [part.cpu() for part in on_gpu.parts], list(fusium.quantize(x, "u4", group).parts), rtol=0, atol=0
    )


def replaced(**changes):
    return lambda x, cache: fusium.sdpa(x, dataclasses.replace(cache, **{k: f(cache) for k, f in changes.items()}), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, _: fusium.quantize(x, "int4"), "dtype is 'int4'; expected one of s8, u8, s4, u4"),
        (
            lambda x, _: fusium.quantize(x, "u4", 5),
            "group is 5; expected a divisor of 64, the head size, or one of token",
        ),
        (lambda x, _: fusium.quantize(x, "u4", 0), "group is 0"),
        (lambda x, _: fusium.quantize(x, "u4", "row"), "group is 'row'"),
        (lambda x, _: fusium.quantize(x[..., :7], "u4"), "head size 7; expected .* an even one"),
        (
            lambda x, _: fusium.quantize(x, "u4", scale_dtype="f64"),
            "scale_dtype is 'f64'; expected one of f16, bf16, f32",
        ),
        (lambda x, _: fusium.quantize(x.int(), "u4"), "'x', the tokens, is s32"),
        (replaced(scales=lambda c: c.scales.double()), "'scales' is 'f64'; expected one of f16, bf16, f32"),
        (replaced(scales=lambda c: c.scales[..., :1]), r"'scales' has shape \(2, 2, 70, 1\); expected \(..., 2\)"),
        (replaced(scales=lambda c: c.scales[:, :, 1:], zero_points=lambda c: None), r"broadcasts to \(2, 2, 70, 2\)"),
        (replaced(zero_point_dtype=lambda c: "u8", zero_points=lambda c: c.data), "'zero_points' has shape"),
        (replaced(data=lambda c: c.data.char()), "'data' has elements of type torch.int8; expected uint8"),
        (replaced(data=lambda c: c.data.mT.contiguous().mT), "'k' .* expected contiguous rows of 32 uint8"),
        (lambda x, c: fusium.store(c, x[:1], torch.tensor([0])), "expected the same shape but for the length"),
        (
            lambda x, c: fusium.store(c, x, torch.tensor([0, 0, 0])),
            r"expected \(2\), for the first tokens, or \(2, 70\)",
        ),
        (lambda x, c: fusium.store(c, x, torch.zeros(2)), "'positions', the positions, is f32"),
        (lambda x, c: fusium.store(c, x, 0), "'positions' is a int"),
        (lambda x, _: fusium.store(x, x[:, :, :1], torch.tensor(3)), "cache 'cache' overlaps 'new'"),
        (lambda x, _: fusium.store(x[:1].expand_as(x), x + 1, torch.tensor(0)), "strides .* overlap"),
        (
            lambda x, c: fusium.store(fusium.Quantized(c.data, c.scales[:1], None, "u4", 32), x, torch.tensor(0)),
            "varies by token",
        ),
    ],
)
def test_a_bad_call_is_named_and_writes_nothing(call, message):
    x = qkv()[1]
    cache, before = fusium.quantize(x, "u4", 32), x.clone()
    with pytest.raises(fusium.Error, match=message):
        call(x, cache)
    assert torch.equal(x, before)
    assert_same(cache, fusium.quantize(x, "u4", 32))
