import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from formulas import DTYPES, assert_accurate, relative_error
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import fusium

UNARY = {
    "relu": functional.relu,
    ("leaky_relu", 0.2): lambda x: functional.leaky_relu(x, 0.2),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "swish": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    ("hardtanh", 0, 6): functional.relu6,
    ("elu", 2): lambda x: functional.elu(x, 2),
    "mish": functional.mish,
    ("softplus", 0.5): lambda x: functional.softplus(x, 0.5, 100),
    "exp": torch.exp,
    "log": torch.log,
    "abs": torch.abs,
    "sqrt": torch.sqrt,
    "square": torch.square,
    ("linear", 2, -1): lambda x: 2 * x - 1,
}


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def layer(device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in ((3, 50, 72), (40, 72), (40,))]


def convolution(x, weight, bias=None, *, transposed=False, **options):
    name = f"conv{'_transpose' if transposed else ''}{weight.dim() - 2}d"
    return getattr(functional, name)(x, weight, bias, **options)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_linear_with_a_chain(device, dtype):
    def formula(x, weight, bias, residual):
        return torch.tanh(functional.leaky_relu(functional.linear(x, weight, bias) + 2 * residual, 0.2))

    inputs = *layer(device, dtype), torch.randn(50, 40, device=device, dtype=dtype)
    y = fusium.linear(*inputs[:3], post=[("add", inputs[3], 2), ("leaky_relu", 0.2), "tanh"])
    assert_accurate(y, formula, *inputs)


@pytest.mark.parametrize("op", UNARY, ids=str)
def test_the_references_post_ops_are_pytorchs(op):
    x = torch.linspace(-9, 9, 401, dtype=torch.float64)[:, None]
    with fusium.engines("reference"):
        y = fusium.linear(x, torch.ones(1, 1, dtype=torch.float64), post=[op])
    torch.testing.assert_close(y, UNARY[op](x), rtol=1e-9, atol=1e-15, equal_nan=True)


def draw_convolution(data):
    """Returns x, the weight, the options and PyTorch's result."""

    def each(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(spatial)]

    spatial, transposed = data.draw(st.integers(1, 3)), data.draw(st.booleans())
    groups, first, second = (data.draw(st.sampled_from(sizes)) for sizes in ((1, 1, 2, 5), (1, 3, 8, 40), (1, 4, 24)))
    options = {"stride": each(1, 3), "padding": each(0, 3), "dilation": each(1, 2), "groups": groups}
    if transposed:
        options |= {"transposed": True, "output_padding": [data.draw(st.integers(0, s - 1)) for s in options["stride"]]}
    x = torch.randn(2, groups * (first if transposed else second), *each(1, 40 // spatial), dtype=torch.float64)
    weight = torch.randn(groups * first, second, *each(1, 4), dtype=torch.float64)
    if data.draw(st.booleans()):
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    try:
        expected = convolution(x, weight, **options)
    except RuntimeError:
        assume(False)
    assume(expected.numel() > 0)
    return x, weight, options, expected


@settings(max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_convolution_is_pytorchs(device, data):
    x, weight, options, expected = draw_convolution(data)
    with fusium.engines("reference"):
        torch.testing.assert_close(fusium.conv(x, weight, **options), expected, rtol=1e-12, atol=1e-12)
    y = fusium.conv(x.to(device, torch.float32), weight.to(device, torch.float32), **options)
    assert relative_error(y.cpu(), expected) < 3e-6


def test_a_transposed_dilated_line(device):
    x, weight = torch.ones(1, 1, 6, device=device), torch.ones(1, 1, 3, device=device)
    y = fusium.conv(x, weight, stride=2, padding=1, output_padding=1, dilation=2, transposed=True)
    assert y.flatten().tolist() == [0, 2, 0, 3, 0, 3, 0, 3, 0, 3, 0, 2, 0, 1]


def test_two_sided_padding_on_numpy_arrays():
    x, weight = torch.randn(4, 9, 8), torch.randn(6, 4, 3, 2)
    y = fusium.conv(x.numpy(), fusium.constant(weight.numpy()), padding=[(2, 0), 1], stride=np.int64(2), post=["relu"])
    assert_accurate(
        torch.from_numpy(y),
        lambda a, b: functional.conv2d(functional.pad(a, (1, 1, 2, 0)), b, stride=2).relu(),
        x,
        weight,
    )


def test_accumulate_adds_to_out_and_with_zero_does_not_read_it(device):
    x, weight, _ = layer(device)
    old = torch.randn(3, 50, 40, device=device)
    out = fusium.linear(x, weight, post=[("accumulate", 0.5), "relu"], out=old.clone())
    assert_accurate(out, lambda a, b, c: (a @ b.T + 0.5 * c).relu(), x, weight, old)
    out = fusium.linear(x, weight, post=[("accumulate", 0)], out=torch.full_like(old, torch.nan))
    assert torch.equal(out, fusium.linear(x, weight))


def test_a_weight_may_change_between_calls(device):
    x, weight = torch.randn(2, 16, 12, 12, device=device), torch.randn(32, 16, 3, 3, device=device)
    before = fusium.conv(x, weight)
    weight.data *= 2
    assert torch.equal(fusium.conv(x, weight), 2 * before)


def test_a_constant_is_packed_once_and_frees_its_memory(device):
    x, weight = torch.randn(2, 16, 12, 12, device=device), torch.randn(32, 16, 3, 3, device=device)
    constant = fusium.constant(weight)
    assert_accurate(fusium.conv(x, constant), functional.conv2d, x, weight)
    packed = constant.packed_bytes
    fusium.conv(x, constant, post=["relu"])
    assert constant.packed_bytes == packed > 0
    assert torch.equal(fusium.conv(x, copy.deepcopy(constant)), fusium.conv(x, constant))
    array = weakref.ref(constant.array)
    del constant
    gc.collect()
    assert array() is None


@pytest.mark.gpu
def test_tf32_follows_pytorchs_setting(monkeypatch):
    x, weight = torch.randn(4, 64, 16, 16, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
    exact = functional.conv2d(x.double(), weight.double())
    assert relative_error(fusium.conv(x, weight), exact) < 3e-6
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert 1e-5 < relative_error(fusium.conv(x, weight), exact) < 4e-4
    x, weight, _ = layer("cuda")
    assert_accurate(fusium.linear(x, weight), functional.linear, x, weight)


@pytest.mark.gpu
def test_a_constant_may_be_packed_while_a_cuda_graph_is_captured():
    x, weight = torch.randn(2, 16, 12, 12, device="cuda"), torch.randn(32, 16, 3, 3, device="cuda")
    constant, graph = fusium.constant(weight), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fusium.conv(x, constant)
    x.normal_()
    graph.replay()
    assert_accurate(y, functional.conv2d, x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["sm90", "sm80"])
@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_offsets_past_2_to_the_31_elements(engine, groups, layout):
    x = torch.empty(130, 64, 512, 512, device="cuda", dtype=torch.float16, memory_format=layout).normal_()
    weight = torch.randn(64, 64 // groups, 3, 3, device="cuda", dtype=torch.float16)
    with fusium.engines(prefer=[engine]):
        y = fusium.conv(x, weight, padding=1, groups=groups, post=[("add", x)])
    assert_accurate(y[-1], lambda a, b: functional.conv2d(a, b, padding=1, groups=groups) + a, x[-1], weight)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: fusium.linear(x, w, post=["selu"]), "no post-op 'selu'; expected one of relu"),
        (lambda x, w: fusium.linear(x, w, post=["add"]), "a post-op is 'add'"),
        (lambda x, w: fusium.linear(x, w, post=[("relu", x)]), "parameters of post-op 'relu'"),
        (lambda x, w: fusium.linear(x, w, post=[("mul", 2.0)]), "'operand' is a float"),
        (lambda x, w: fusium.linear(x, w, post=[("mul", w)]), r"\(40, 72\), does not broadcast"),
        (lambda x, w: fusium.linear(x, w, post=["accumulate"]), "no `out`"),
        (lambda x, w: fusium.constant(w.requires_grad_()), "requires a gradient"),
        (lambda x, w: fusium.conv(x, x, stride=1.5), "stride is 1.5"),
        (lambda x, w: fusium.conv(x, x, padding=[(1, 2, 3)]), "padding is"),
        (lambda x, w: fusium.conv(x, x, groups=0), "groups is 0"),
        (lambda x, w: fusium.conv(x, x, groups=1.5), "groups is 1.5"),
        (lambda x, w: fusium.conv(x, x, stride=1 << 70), f"is {1 << 70}; expected an integer of 64 bits"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(fusium.Error, match=message):
        call(*layer()[:2])


@pytest.mark.parametrize("dynamic", [False, True])
def test_traces_under_torch_compile(dynamic):
    def function(image, kernel, x, weight, bias):
        y = fusium.conv(image, kernel, stride=2, padding=[(1, 0), 1], post=[("hardtanh", 0, 6)])
        out = fusium.linear(x, weight, bias, post=["gelu", ("mul", bias, 2)])
        fusium.linear(x, weight, post=["accumulate"], out=out)
        return y, fusium.conv(y, kernel, stride=3, transposed=True), out

    inputs = torch.randn(2, 9, 8, 4).movedim(-1, 1), torch.randn(6, 4, 3, 3), *layer()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
