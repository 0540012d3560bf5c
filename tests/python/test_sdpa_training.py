"""Attention's gradients and dropout, through the function, the graph and the drop-in."""

import numpy as np
import pytest
import torch
from formulas import attention, logits, qkv, ragged_attention, relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.checkpoint import checkpoint

import fusium
import fusium.torch


def gradients(function, inputs, dtype=None):
    """Those of a fixed random sum of the results, by the floating inputs."""
    leaves = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(result.shape, generator=generator).bfloat16().to(result) for result in results]
    return torch.autograd.grad(results, leaves, upstream)


def assert_accurate_gradients(function, formula, *inputs):
    """Holds each gradient to twice the error of the formula's in the inputs' type, or to 3e-6."""
    exact = gradients(formula, inputs, torch.float64)
    for ours, plain, expected in zip(gradients(function, inputs), gradients(formula, inputs), exact, strict=True):
        assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
        assert relative_error(ours, expected) <= max(2 * relative_error(plain, expected), 3e-6)


def kept(shape, dropout, seed, device="cpu"):
    """Dropout's mask for scores of this shape: flat attention to an identity matrix shows it."""
    q, k = torch.zeros(*shape[:-1], 8, device=device), torch.zeros(shape[-1], 8, device=device)
    return fusium.sdpa(q, k, torch.eye(shape[-1], device=device), dropout=dropout, seed=seed) != 0


def dropped_attention(q, k, v, keeps, dropout, **options):
    weights = logits(q, k, **options).softmax(-1) * keeps / (1 - dropout)
    return weights @ v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": "bottom_right", "scale": -0.3},
        {"window": (5, 30), "softcap": 3.0, "alibi": torch.tensor([0.5, 0.0, 0.25, 0.125])},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_the_reference_agrees_with_autograd_in_f64(options):
    inputs = *qkv(dtype=torch.float64, q_len=20, kv_len=27, size=16), torch.randn(4, 1, 27), torch.randn(4)

    def ours(q, k, v, mask, sinks):
        return fusium.sdpa(q, k, v, mask=mask, sinks=sinks, return_lse=True, **options)

    def formula(q, k, v, mask, sinks):
        extra = {"mask": mask, "sinks": sinks}
        return attention(q, k, v, **extra, **options), logits(q, k, **extra, **options).logsumexp(-1)

    with fusium.engines("reference"):
        results = gradients(ours, inputs, torch.float64)
    for result, expected in zip(results, gradients(formula, inputs, torch.float64), strict=True):
        assert relative_error(result, expected) < 1e-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_of_q_k_and_v(device, dtype):
    assert_accurate_gradients(
        lambda *x: fusium.sdpa(*x, causal=True), lambda *x: attention(*x, causal=True), *qkv(device, dtype)
    )


def test_gradients_of_the_mask_and_the_sinks_and_through_the_lse(device):
    def formula(q, k, v, mask, sinks):
        return attention(q, k, v, mask=mask, sinks=sinks), logits(q, k, mask=mask, sinks=sinks).logsumexp(-1)

    def ours(q, k, v, mask, sinks):
        return fusium.sdpa(q, k, v, mask=mask, sinks=sinks, return_lse=True)

    inputs = *qkv(device), torch.randn(4, 50, 70, device=device), 7 + torch.randn(4, device=device)
    assert_accurate_gradients(ours, formula, *inputs)
    v = inputs[2]
    assert_accurate_gradients(
        lambda q, k, *rest: ours(q, k, v, *rest)[1],
        lambda q, k, *rest: formula(q, k, v.to(q.dtype), *rest)[1],
        *inputs[:2],
        *inputs[3:],
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((9, 64), (11, 64), (11, 64), (11,)),
        ((2, 1, 9, 64), (3, 11, 64), (1, 1, 11, 64), (1, 11)),
        ((2, 3, 4, 9, 64), (3, 2, 11, 64), (2, 1, 2, 11, 64), (3, 1, 9, 11)),
    ],
    ids=str,
)
def test_gradients_are_summed_over_what_is_broadcast(device, shapes):
    assert_accurate_gradients(
        lambda q, k, v, mask: fusium.sdpa(q, k, v, mask=mask),
        lambda q, k, v, mask: attention(q, k, v, mask=mask),
        *(torch.randn(shape, device=device) for shape in shapes),
    )


def test_gradients_of_ragged_batches_and_of_one_tensor_in_every_role(device):
    lengths = torch.tensor([33, 50], device=device)
    assert_accurate_gradients(
        lambda x: fusium.sdpa(x, x, x, scale=0.01, q_lengths=lengths, kv_lengths=lengths),
        lambda x: ragged_attention(x, x, x, [33, 50], [33, 50], scale=0.01),
        qkv(device)[0],
    )


def test_gradients_pass_through_out(device):
    assert_accurate_gradients(lambda q, k, v: fusium.sdpa(q, k, v, out=torch.empty_like(q)), attention, *qkv(device))


@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len"])
def test_empty_inputs_give_zero_gradients(device, empty):
    inputs = qkv(device, **{empty: 0})
    for gradient, tensor in zip(gradients(fusium.sdpa, inputs), inputs, strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))


def test_pytorchs_determinism_setting_makes_gradients_repeat(device):
    inputs = qkv(device, torch.bfloat16, q_len=300, kv_len=900)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (gradients(fusium.sdpa, inputs) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_under_torch_compile(device, dynamic):
    def function(q, k, mask, sinks):
        return fusium.sdpa(q, k, k, mask=mask, sinks=sinks, dropout=0.2, seed=5, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    inputs = *qkv(device)[:2], torch.randn(70, 50, device=device).T, torch.randn(4, device=device)
    torch.testing.assert_close(gradients(compiled, inputs), gradients(function, inputs))


def test_what_has_no_gradient_is_refused():
    q, k, v = qkv()
    q.requires_grad_()
    with pytest.raises(fusium.Error, match="'scale' needs a gradient; only q, k, v"):
        fusium.sdpa(q, k, v, scale=torch.ones(1, requires_grad=True))
    with pytest.raises(fusium.Error, match="'q' needs a gradient, which a paged or quantized cache"):
        fusium.sdpa(q, fusium.quantize(k, "s8"), v)
    (dq,) = torch.autograd.grad(fusium.sdpa(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(fusium.Error, match="no second derivative"):
        dq.sum().backward()


def test_the_graph_has_both_passes(device):
    q, k, v = qkv(device)
    d_o, seed = torch.randn_like(q), torch.tensor([3, 4], device=device)
    graph = fusium.Graph()
    bound = {
        graph.input(name, like=x): x
        for name, x in zip(("q", "k", "v", "d_o", "seed"), (q, k, v, d_o, seed), strict=True)
    }
    *inputs, upstream, seed_input = bound
    forward = graph.sdpa(*inputs, dropout=0.3, seed=(3, 4), return_lse_rest=True)
    dk = graph.sdpa_backward(*inputs, forward, upstream, dropout=0.3, seed=seed_input, deterministic=True)["k"]
    graph.output(dk)
    result = torch.empty_like(k)
    graph.build(device).execute(bound | {dk: result})
    (expected,) = torch.autograd.grad(fusium.sdpa(q, k.requires_grad_(), v, dropout=0.3, seed=seed), k, d_o)
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_keeps_independent_weights_at_its_rate(device, dropout):
    masks = torch.stack([kept((2, 3, 256, 64), dropout, seed, device) for seed in (0, 1, (0, 1))]).double()
    noise = (masks - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5
    five_sigma = 5 / noise.numel() ** 0.5
    assert abs(noise.mean()) < five_sigma
    for dimension in range(noise.dim()):  # Seeds, batch entries, heads, rows and keys.
        assert abs((noise * noise.roll(1, dimension)).mean()) < 2 * five_sigma
    for dimension in (-1, -2):  # Each row's count of kept weights, and each key's, is binomial.
        assert 0.85 < noise.sum(dimension).var() / noise.shape[dimension] < 1.15


def test_both_passes_drop_the_same_weights_on_every_engine(device):
    with fusium.engines("reference"):
        keeps = kept((2, 4, 50, 70), 0.3, (7, 9)).to(device)
    assert_accurate_gradients(
        lambda *x: fusium.sdpa(*x, dropout=0.3, seed=(7, 9)), lambda *x: dropped_attention(*x, keeps, 0.3), *qkv(device)
    )


def test_dropouts_mask_does_not_depend_on_the_batchs_layout(device):
    q, k, v = torch.randn(3, 3, 2, 2, 9, 64, device=device).transpose(1, 2)
    merged = fusium.sdpa(*(x.flatten(0, 1) for x in (q, k, v)), dropout=0.5, seed=-1)
    torch.testing.assert_close(fusium.sdpa(q, k, v, dropout=0.5, seed=-1).flatten(0, 1), merged)


def test_dropout_follows_pytorchs_seed(device):
    inputs = qkv(device)
    runs = []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append([fusium.sdpa(*inputs, dropout=0.5) for _ in range(2)])
    assert all(map(torch.equal, *runs))
    assert not torch.equal(*runs[0])


def test_dropout_on_numpy_arrays():
    inputs = qkv()
    arrays = [tensor.numpy() for tensor in inputs]
    assert np.array_equal(fusium.sdpa(*arrays, dropout=0.5, seed=-2), fusium.sdpa(*inputs, dropout=0.5, seed=-2))
    assert not np.array_equal(fusium.sdpa(*arrays, dropout=0.5), fusium.sdpa(*arrays, dropout=0.5))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_drops_other_weights():
    q, k, v = qkv("cuda")
    v.requires_grad_()

    def step():
        with fusium.torch.enabled(strict=True):
            o = torch_sdpa(q, k, v, dropout_p=0.5, enable_gqa=True)
        return o.detach(), torch.autograd.grad(o.sum(), v)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o, dv = step()
    outputs = []
    for _ in range(2):
        graph.replay()
        outputs.append(o.clone())
        # The output is linear in v, so this holds only if both passes had the same mask.
        torch.testing.assert_close((dv.double() * v).sum(), o.double().sum(), rtol=0, atol=1e-2)
    assert not torch.equal(*outputs)


def served(function):
    def call(*inputs):
        with fusium.torch.enabled(strict=True):
            return function(*inputs)

    return call


def test_the_drop_in_serves_training(device):
    assert_accurate_gradients(
        served(lambda q, k, v, mask: torch_sdpa(q, k, v, mask, enable_gqa=True)),
        lambda q, k, v, mask: attention(q, k, v, mask=mask),
        *qkv(device),
        torch.randn(50, 70, device=device),
    )
    assert fusium.torch.stats().served.total() == 1


def test_the_drop_ins_output_may_be_overwritten_where_pytorchs_may(device):
    inputs = [tensor[0] for tensor in qkv(device, kv_heads=4)]
    assert_accurate_gradients(served(lambda *x: torch_sdpa(*x).mul_(2)), lambda *x: attention(*x) * 2, *inputs)


def test_checkpointing_repeats_the_drop_ins_dropout(device):
    inputs = qkv(device, kv_heads=4)
    results = []
    with fusium.torch.enabled(strict=True):
        for function in (torch_sdpa, lambda *x: checkpoint(torch_sdpa, *x, use_reentrant=False)):
            torch.manual_seed(2)
            results.append(gradients(lambda *x, function=function: function(*x, None, 0.3), inputs))
    torch.testing.assert_close(*results)


def penalized(function):
    """Makes the gradients themselves the results."""
    return lambda *inputs: torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"attn_mask": torch.ones(50, 70).tril(-1) > 0}], ids=["causal", "mask"]
)
def test_the_drop_in_can_be_differentiated_twice(options):
    def function(q, k):
        return torch_sdpa(q, k, k, scale=0.05, enable_gqa=True, **options)

    inputs = qkv()[:2]
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(penalized(function), inputs, torch.float64)
    for result, exact in zip(gradients(penalized(served(function)), inputs), expected, strict=True):
        assert relative_error(result, exact) < 3e-6


def test_the_drop_ins_second_derivative_has_the_same_dropout(device):
    inputs = qkv(device, kv_len=300)
    torch.manual_seed(4)
    keeps = kept((2, 4, 50, 300), 0.3, None, device)
    expected = gradients(penalized(lambda *x: dropped_attention(*x, keeps, 0.3)), inputs, torch.float64)
    torch.manual_seed(4)
    results = gradients(penalized(served(lambda *x: torch_sdpa(*x, dropout_p=0.3, enable_gqa=True))), inputs)
    assert max(map(relative_error, results, expected)) < 3e-6


def test_the_drop_ins_backward_pass_can_be_batched():
    q, k, v = qkv(batch=1, kv_heads=4, q_len=3, kv_len=5, size=4)
    ours = torch.autograd.functional.jacobian(served(lambda x: torch_sdpa(x, k, v)), q, vectorize=True)
    torch.testing.assert_close(ours, torch.autograd.functional.jacobian(lambda x: attention(x, k, v), q))


@pytest.mark.parametrize("side", ["q_offsets", "kv_offsets"])
def test_falling_offsets_leave_the_backward_pass_usable(device, side):
    inputs = [torch.randn(2, 600, 64, device=device, dtype=torch.bfloat16) for _ in range(3)]
    rising = dict.fromkeys(["q_offsets", "kv_offsets"], torch.tensor([0, 10, 300, 400, 600], device=device))
    before = gradients(lambda *x: fusium.sdpa(*x, **rising), inputs)
    gradients(lambda *x: fusium.sdpa(*x, **rising | {side: torch.tensor([0, 10, 300, 0, 600], device=device)}), inputs)
    assert all(map(torch.equal, gradients(lambda *x: fusium.sdpa(*x, **rising), inputs), before))
