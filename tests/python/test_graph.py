import numpy as np
import pytest
import torch
from formulas import assert_accurate, attention
from torch.nn import functional

import fusium


def test_attention_with_its_projections(device):
    def formula(x, projection, mixing):
        heads = (x @ projection.T).unflatten(-1, (6, 32)).transpose(1, 2)
        return functional.gelu(attention(*heads.split(2, 1), causal=True).transpose(1, 2).flatten(2) @ mixing.T) + x

    arrays = [torch.randn(shape, device=device) / 4 for shape in ((2, 40, 64), (192, 64), (64, 64))]
    graph = fusium.Graph()
    x, mixing = graph.input("x", like=arrays[0]), graph.input("mixing", "f32", (64, 64))
    qkv = graph.linear(x, graph.constant("projection", fusium.constant(arrays[1])), name="qkv")
    heads = graph.permute(graph.reshape(qkv, (2, 40, 6, -1)), (0, 2, 1, 3))
    o, _ = graph.sdpa(*(graph.slice(heads, 1, i, i + 2) for i in (0, 2, 4)), causal=True, name="attend")
    mixed = graph.linear(graph.reshape(graph.permute(o, (0, 2, 1, 3)), x.shape), mixing, post=["gelu"], name="mix")
    y = graph.binary("add", mixed, x)
    graph.output(y)
    plan = graph.build(device)
    del graph

    result = torch.empty(y.shape, device=device)
    plan.execute({x: arrays[0], mixing: arrays[2], y: result})
    assert_accurate(result, formula, *arrays)
    assert [node.split("_")[0] for node, _ in plan.steps] == ["qkv", "attend", "mix + add"]


def convolution():
    graph = fusium.Graph()
    x, weight = graph.input("x", "f32", (1, 3, 8, 8), layout="channels_last"), graph.input("w", "f32", (5, 3, 3, 3))
    y = graph.unary("leaky_relu", graph.conv(x, weight, padding=1), 0.5)
    return graph, x, weight, y


def test_numpy_arrays_and_an_output_of_another_type():
    graph, x, weight, y = convolution()
    assert (y.dtype, y.shape, y.strides) == ("f32", (1, 5, 8, 8), (320, 1, 40, 5))
    image, kernel, result = torch.randn(1, 8, 8, 3).movedim(-1, 1), torch.randn(5, 3, 3, 3), np.empty(y.shape, "f2")
    graph.output(y, like=result)
    graph.build(threads=1).execute({x: image.numpy(), weight: kernel.numpy(), y: result})
    expected = functional.leaky_relu(functional.conv2d(image, kernel, padding=1), 0.5)
    torch.testing.assert_close(torch.from_numpy(result), expected.half())
    assert graph.explain(prefer=["reference"])[0] == "conv + leaky_relu_1: reference accepts"


def test_an_array_must_match_its_description():
    graph, x, _, y = convolution()
    graph.output(y)
    with pytest.raises(fusium.Error, match=r"'x' is f32 .* \(192, 64, 8, 1\); expected f32 .* \(192, 1, 24, 3\)"):
        graph.build().execute({x: torch.zeros(x.shape)})
    with pytest.raises(fusium.Error, match="device is 'gpu'"):
        graph.build("gpu")
    with pytest.raises(fusium.Error, match="dtype is 'float'"):
        graph.input("z", "float", (1,))
