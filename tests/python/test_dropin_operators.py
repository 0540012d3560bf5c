"""The operators that PyTorch has for oneDNN and for other devices, called directly."""

import pytest
import torch
from dropin import assert_like_stock, served, with_gradients
from torch.nn import functional

import fusium
import fusium.torch

pytestmark = pytest.mark.usefixtures("exact_f32")
aten, mkldnn = torch.ops.aten, torch.ops.mkldnn
GEOMETRY = [1, 0], [2, 1], [1, 1], 2
TRANSPOSED = [1, 0], [1, 0], [2, 1], [1, 1], 2
RELU = "relu", [], ""
UNARY = [
    *((name, [], "") for name in ("none", "relu", "sigmoid", "tanh", "swish", "hardswish", "hardsigmoid")),
    ("leaky_relu", [0.2], ""),
    ("hardtanh", [-1, 0.5], ""),
    ("gelu", [], "none"),
    ("gelu", [], "tanh"),
]


def random(*shapes, device="cpu"):
    return [torch.randn(shape).to(device) for shape in shapes]


def all_six(device):
    torch.manual_seed(2)
    rows, matrix, bias, table = random((3, 8), (6, 8), (6,), (3, 6), device=device)
    x, weight, transposed, other = random((2, 4, 7, 6), (6, 2, 3, 3), (4, 3, 3, 3), (2, 6, 4, 4), device=device)
    target = other.clone()
    mkldnn._convolution_pointwise_.binary(target, x, weight, bias, *GEOMETRY, "add", None, *RELU)
    return [
        mkldnn._linear_pointwise(rows, matrix, bias, *RELU),
        mkldnn._linear_pointwise.binary(rows, table, matrix, bias, "sub"),
        mkldnn._convolution_pointwise(x, weight, bias, *GEOMETRY, *RELU),
        mkldnn._convolution_pointwise.binary(x, other, weight, bias, *GEOMETRY, "mul", None, *RELU),
        mkldnn._convolution_transpose_pointwise(x, transposed, bias, *TRANSPOSED, *RELU),
        target,
    ]


def test_the_six_operators_match_onednn(device):
    with fusium.torch.enabled(strict=True):
        results = all_six(device)
    torch.testing.assert_close(results, all_six("cpu"), check_device=False, check_stride=True, rtol=1e-4, atol=1e-4)
    assert served() == {"linear": 2, "conv": 4}


@pytest.mark.parametrize("unary", UNARY, ids=str)
def test_unary_attributes(unary):
    inputs = random((3, 8), (6, 8), (6,))
    assert_like_stock(lambda: mkldnn._linear_pointwise(*inputs, *unary))


@pytest.mark.parametrize("binary", ["add", "sub", "mul", "div"])
def test_binary_attributes(binary):
    inputs = random((3, 8), (3, 6), (6, 8), (6,))
    assert_like_stock(lambda: mkldnn._linear_pointwise.binary(*inputs, binary))


def test_weights_that_onednn_has_packed():
    rows, matrix, x, weight, transposed = random((3, 8), (6, 8), (2, 4, 7, 6), (6, 2, 3, 3), (4, 3, 3, 3))
    matrix = mkldnn._reorder_linear_weight(matrix, 3)
    weight = mkldnn._reorder_convolution_weight(weight, *GEOMETRY, x.shape)
    transposed = mkldnn._reorder_convolution_transpose_weight(transposed, *TRANSPOSED, x.shape)
    assert_like_stock(
        lambda: [
            mkldnn._linear_pointwise(rows, matrix, None, *RELU),
            mkldnn._convolution_pointwise(x, weight, None, *GEOMETRY, *RELU),
            mkldnn._convolution_transpose_pointwise(x, transposed, None, *TRANSPOSED, *RELU),
        ],
        strict=False,
    )
    assert (served(), fusium.torch.stats().handed_back.total()) == ({"linear": 1, "conv": 1}, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mkldnn._linear_pointwise(x, x, None, "selu", [], ""), "'selu'; expected one of none, relu, sigmoid"),
        (lambda x: mkldnn._linear_pointwise(x, x, None, "gelu", [], "fast"), "'fast'; expected one of none, tanh"),
        (lambda x: mkldnn._linear_pointwise(x, x, None, "hardtanh", [0], ""), "expected 2 number"),
        (lambda x: mkldnn._linear_pointwise.binary(x, x, x, None, "pow"), "'pow'; expected one of add, sub, mul, div"),
    ],
)
def test_a_bad_attribute_is_refused_with_the_known_ones(call, message):
    with fusium.torch.enabled(), pytest.raises(fusium.Error, match=message):
        call(torch.ones(2, 2))


@pytest.mark.parametrize("transposed", [False, True])
def test_overrideable_convolution(device, transposed):
    inputs = [x.requires_grad_() for x in random((2, 8, 8, 8), (8, 8, 3, 3), (8,), device=device)]
    options = [1, 1], [1, 1], [1, 1], transposed, [0, 0], 1
    with fusium.torch.enabled():
        results = with_gradients(aten.convolution_overrideable(*inputs, *options), *inputs)
    expected = with_gradients(aten.convolution(*inputs, *options), *inputs)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-3)
    assert served() == {"conv": 1, "conv_backward": 3}


@pytest.mark.parametrize("masked", [False, True])
def test_overrideable_attention(device, masked):
    shapes = [(2, 4, 30, 16)] * 3 + [(2, 4, 30, 30)] * masked
    inputs = [x.requires_grad_() for x in random(*shapes, device=device)]
    with fusium.torch.enabled():
        o, lse, *_ = aten._scaled_dot_product_fused_attention_overrideable(*inputs, scale=0.3)
        results = with_gradients(o, *inputs)
    expected = with_gradients(functional.scaled_dot_product_attention(*inputs, scale=0.3), *inputs)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(lse, (inputs[0] @ inputs[1].mT * 0.3 + sum(inputs[3:])).logsumexp(-1))


def test_overrideable_attention_drops_the_same_weights_in_both_passes():
    q, v = torch.randn(1, 1, 9, 4), torch.eye(9)[None, None].requires_grad_()
    with fusium.torch.enabled():
        weights = aten._scaled_dot_product_fused_attention_overrideable(q, q, v, dropout_p=0.5)[0]
        (dv,) = torch.autograd.grad(weights, v, v.detach())
    assert (weights == 0).any()
    torch.testing.assert_close(dv, weights.mT)
