import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from dropin import assert_like_stock, with_gradients
from formulas import assert_accurate, attention
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fusium
import fusium.torch


def served():
    return fusium.torch.stats().served.total()


def qkv(device="cpu", heads=4, kv_heads=4):
    return [torch.randn(2, count, 30, 16, device=device) for count in (heads, kv_heads, kv_heads)]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_serves_attention(device, mode):
    q, k, v = qkv(device, kv_heads=2)
    with fusium.torch.enabled(strict=True), mode():
        o = sdpa(q, k, v, is_causal=True, scale=0.7, enable_gqa=True)
    assert_accurate(o, attention, q, k, v, causal=True, scale=0.7)
    assert fusium.torch.stats().served == {("sdpa", "simd" if device == "cpu" else "sm80"): 1}


@pytest.mark.parametrize("shape", [(30, 30), (2, 1, 1, 30), (4, 30, 30), (2, 1, 30, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16], ids=str)
def test_serves_masks(device, shape, dtype):
    q, k, v = (tensor.bfloat16() for tensor in qkv(device))
    numbers = torch.randn(shape, device=device)
    mask = numbers > 0 if dtype == torch.bool else numbers.masked_fill(numbers < 0, -torch.inf).to(dtype)
    with fusium.torch.enabled(strict=True):
        o = sdpa(q, k, v, mask)
    assert_accurate(o, attention, q, k, v, mask=mask)
    assert served() == 1


def test_hidden_rows_and_rows_at_the_lowest_value_match_pytorch(device):
    q, k, v = qkv(device)
    mask = torch.zeros(30, 30, device=device)
    mask[:, 20:] = mask[1] = torch.finfo(mask.dtype).min
    mask[0] = -torch.inf
    with fusium.torch.enabled(strict=True):
        o = sdpa(q, k, v, mask)
    torch.testing.assert_close(o.cpu(), sdpa(q.cpu(), k.cpu(), v.cpu(), mask.cpu()))
    torch.testing.assert_close(o[:, :, 1], v.mean(2))
    assert (served(), o[:, :, 0].any()) == (1, False)


def test_serves_under_autocast(device):
    q, k, v = qkv(device)
    with fusium.torch.enabled(strict=True), torch.autocast(device, torch.bfloat16):
        o = sdpa(q, k, v)
    assert served() == 1
    assert torch.equal(o, fusium.sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16()))


@pytest.mark.parametrize(
    "shapes",
    [((5, 8), (7, 8)), ((3, 5, 8), (3, 7, 8)), ((2, 3, 2, 5, 8), (3, 2, 7, 8)), ((2, 4, 5, 8), (1, 1, 7, 8))],
    ids=str,
)
def test_ranks_and_broadcasting_match_pytorch(shapes):
    q, k = map(torch.randn, shapes)
    with fusium.torch.enabled(strict=True):
        o = sdpa(q, k, k)
    torch.testing.assert_close(o, sdpa(q, k, k))
    assert served() == 1


def with_gradient(q, k, v):
    return torch.func.grad(lambda x: sdpa(x, k, v).square().sum())(q)


def with_tangent(q, k, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q, k)[0], k[0], v[0])).tangent


def with_dropout(q, k, v):
    torch.manual_seed(1)
    return sdpa(q.double(), k.double(), v.double(), dropout_p=0.5)


def with_backend(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda q, k, v: sdpa(q, k, v, torch.ones(30, 30), is_causal=True), "beside is_causal"),
        (lambda q, k, v: sdpa(q.double(), k.double(), v.double()), "attention"),
        (lambda q, k, v: sdpa(torch._neg_view(q), k, v), "not plain memory"),
        (with_gradient, "not plain memory"),
        (with_tangent, "gradient"),
        (with_dropout, "f64"),
        (with_backend, "sdpa_kernel"),
    ],
)
def test_hands_back_what_it_does_not_serve(call, reason):
    inputs = qkv()
    expected = call(*inputs)
    with fusium.torch.enabled():
        assert torch.equal(call(*inputs), expected)
    ((counted, count),) = fusium.torch.stats().handed_back.items()
    assert reason in counted
    assert (count, served()) == (1, 0)
    with fusium.torch.enabled(strict=True), pytest.raises(fusium.Error, match=reason):
        call(*inputs)


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_nested_tensors_still_work():
    def nested(x):
        x = torch.nested.nested_tensor([x[0], x[1, :, :9]])
        return sdpa(x, x, x).unbind()

    q, k, v = qkv()
    calls = [
        lambda: torch.vmap(sdpa)(q, k, v),
        lambda: torch.func.grad(lambda x: sdpa(x, k, v).square().sum())(q),
        lambda: torch.compile(lambda *x: sdpa(*x) + 1, backend="aot_eager", fullgraph=True)(q, k, v),
        lambda: nested(q),
    ]
    with fusium.torch.enabled():
        results = [call() for call in calls]
    torch.testing.assert_close(results, [call() for call in calls])
    for call, reason in ((calls[0], "it is under vmap"), (calls[3], "it has a nested tensor")):
        assert fusium.torch.stats().handed_back[f"scaled_dot_product_attention: {reason}"] == 1
        with fusium.torch.enabled(strict=True), pytest.raises(fusium.Error, match=reason):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: sdpa(*qkv(kv_heads=2)),
        lambda: sdpa(*qkv(), torch.ones(30, 30).half()),
        lambda: sdpa(*qkv(), torch.ones(30, 31)),
        lambda: sdpa(*qkv(), torch.ones(1, 2, 4, 30, 30)),
        lambda: sdpa(*qkv(kv_heads=3), enable_gqa=True),
        lambda: sdpa(*qkv()[:2], torch.ones(2, 4, 30, 16).half()),
    ],
)
def test_bad_calls_raise_pytorchs_own_errors(call):
    with pytest.raises(RuntimeError) as stock:
        call()
    with fusium.torch.enabled(), pytest.raises(RuntimeError) as ours:
        call()
    assert (ours.type, str(ours.value)) == (stock.type, str(stock.value))


def test_enabling_nests_and_disabling_restores():
    inputs = qkv()
    fusium.torch.enable()
    with fusium.torch.enabled(ops=[]):
        sdpa(*inputs)
    assert served() == 0
    sdpa(*inputs)
    fusium.torch.disable()
    sdpa(*inputs)
    assert served() == 1


def test_blocks_may_end_out_of_order_as_those_of_threads_do():
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    for block in (first, second):
        block.enter_context(fusium.torch.enabled())
    for block in (first, second):
        block.close()
        sdpa(*qkv())
        assert served() == 1


def test_another_thread_may_compute_while_it_is_switched():
    x, done = torch.ones(8, 8), threading.Event()

    def work():
        while not done.is_set():
            assert torch.nn.functional.linear(x, x).sum() == 512

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            for _ in range(30):
                with fusium.torch.enabled():
                    done.wait(0.001)
        finally:
            done.set()
        worker.result()


@pytest.mark.parametrize("mode", ["inference", "training", "compiled"])
def test_the_output_is_contiguous_where_the_math_backends_is(mode):
    q = torch.randn(2, 5, 4, 8, requires_grad=mode == "training").transpose(1, 2)

    def call():
        return sdpa(q[0], q[0], q[0]), sdpa(q, q[:, :1], q[:, :1]), sdpa(q, q, q[..., :4]), sdpa(q, q, q)

    assert_like_stock(torch.compile(call, backend="aot_eager") if mode == "compiled" else call)
    assert served() == 4


@pytest.mark.parametrize("made_under", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 1, 5, 8), torch.bool), ((2, 5, 8), torch.float32)], ids=str)
def test_a_mask_that_pytorch_does_not_keep_may_change_before_the_backward_pass(made_under, shape, dtype):
    q = torch.randn(shape, requires_grad=True)

    def call():
        with made_under():
            mask = torch.ones(5, 5, dtype=dtype).tril()
        o = sdpa(q, q, q, mask.expand(*shape[:-1], 5))
        with made_under():
            mask.fill_(1)
        return with_gradients(o, q)

    assert_like_stock(call, strides=False)


def test_an_unknown_operation_is_refused():
    with pytest.raises(fusium.Error, match="no operation 'softmax'; expected one of sdpa"):
        fusium.torch.enable(["softmax"])
