"""ONNX's backend test cases, on Fusium's functions. docs/testing.md has the counts."""

import importlib
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import _NodeTestCases
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.numpy_helper import to_array
from torch.nn import functional

import fusium


def joined(past, new, length):
    """Returns a cache of this length that has both."""
    cache = functional.pad(past, (0, 0, 0, length - past.shape[2]))
    fusium.store(cache, new, torch.full((len(new),), past.shape[2], device=new.device))
    return cache


def attention(q, k, v, mask=None, past_k=None, past_v=None, lengths=None, **attributes):
    """Returns all outputs but the last, the scores."""
    flat, causal, caches = q.dim() == 3, attributes.get("is_causal"), []
    if flat:
        heads = attributes["q_num_heads"], attributes["kv_num_heads"], attributes["kv_num_heads"]
        q, k, v = (x.unflatten(-1, (count, -1)).transpose(1, 2) for x, count in zip((q, k, v), heads, strict=True))
    if past_k is not None:
        # The first query faces the first new key, even if there are more or fewer new keys than queries.
        keys, faced = past_k.shape[2] + k.shape[2], past_k.shape[2] + q.shape[2]
        k, v = joined(past_k, k, max(keys, faced)), joined(past_v, v, max(keys, faced))
        caches = [k[:, :, :keys], v[:, :, :keys]]
        lengths = torch.full((len(q),), faced, device=q.device) if causal else None
        mask = q.new_ones(keys, dtype=torch.bool) if mask is None and faced > keys else mask
    if mask is not None:  # A short one hides the remaining keys.
        hidden = False if mask.dtype == torch.bool else -torch.inf
        mask = functional.pad(mask, (0, k.shape[2] - mask.shape[-1]), value=hidden)
    sides = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    o = fusium.sdpa(
        *(q, k, v),
        mask=mask,
        causal=("top_left" if lengths is None else "bottom_right") if causal else False,
        scale=attributes.get("scale"),
        softcap=attributes.get("softcap"),
        window=[None if side < 0 else side for side in sides],
        kv_lengths=lengths,
    )
    return [o.transpose(1, 2).flatten(2) if flat else o, *caches]


def convolution(x, weight, bias=None, *, transposed=False, **attributes):
    rank, sizes, automatic = x.dim() - 2, np.array(x.shape[2:]), attributes.get("auto_pad")
    stride, dilation = (np.array(attributes.get(name, [1] * rank)) for name in ("strides", "dilations"))
    extra = np.array(attributes.get("output_padding", [0] * rank))
    before, after = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank))
    if automatic or "output_shape" in attributes:
        span = (np.array(weight.shape[2:]) - 1) * dilation + 1
        if transposed:
            total = (sizes - 1) * stride + span + extra - attributes.get("output_shape", sizes * stride)
            extra = extra + np.maximum(-total, 0)
        else:
            total = (sizes - 1) // stride * stride + span - sizes
        total = np.maximum(total, 0)
        before = (total + (automatic != b"SAME_UPPER")) // 2
        after = total - before
    options = {"stride": stride, "dilation": dilation, "output_padding": extra, "padding": np.stack((before, after), 1)}
    options = {name: array.tolist() for name, array in options.items()}
    return [fusium.conv(x, weight, bias, groups=attributes.get("group", 1), transposed=transposed, **options)]


def gemm(a, b, c=None, *, alpha=1.0, beta=1.0, **attributes):
    post = [("linear", alpha, 0), *([] if c is None else [("add", c, beta)])]
    return [fusium.linear(a.T if attributes.get("transA") else a, b if attributes.get("transB") else b.T, post=post)]


OPERATORS = {
    "Attention": attention,
    "Conv": convolution,
    "ConvTranspose": lambda *inputs, **attributes: convolution(*inputs, transposed=True, **attributes),
    "Gemm": gemm,
}


def collect():
    """Yields the cases that have one of the operators, each with its graph, inputs and outputs."""
    for name in OPERATORS:  # ONNX's own loader would make the cases of all its operators, which takes long.
        importlib.import_module(f"onnx.backend.test.case.node.{name.lower()}")
    for case in _NodeTestCases:
        if "_expanded" not in case.name:
            yield case, case.model.graph, *case.data_sets[0]
    for case in load_model_tests(kind="pytorch-converted") + load_model_tests(kind="pytorch-operator"):
        graph, data = onnx.load(Path(case.model_dir, "model.onnx")).graph, Path(case.model_dir, "test_data_set_0")
        if graph.node[-1].op_type in OPERATORS:
            files = (sorted(data.glob(f"{kind}_*.pb")) for kind in ("input", "output"))
            yield case, graph, *([to_array(onnx.load_tensor(path)) for path in paths] for paths in files)


CASES = {case.name.removeprefix("test_"): (case, *rest) for case, *rest in collect()}


def run(graph, inputs, device):
    """Returns the values of the graph by name."""

    def tensor(array):  # By way of bytes, since PyTorch does not know NumPy's bfloat16.
        data = torch.frombuffer(bytearray(array.tobytes()), dtype=getattr(torch, array.dtype.name))
        return data.view(array.shape).to(device)

    values = {weight.name: tensor(to_array(weight)) for weight in graph.initializer}
    names = [value.name for value in graph.input if value.name not in values]
    values |= dict(zip(names, map(tensor, inputs), strict=True)) | {"": None}
    for node in graph.node:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Constant":
            outputs = [tensor(to_array(attributes["value"]))]
        else:
            outputs = OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
        values |= zip(node.output, outputs, strict=False)
    return values


def test_no_case_is_missing():
    counts = Counter(graph.node[-1].op_type for _, graph, _, _ in CASES.values())
    assert counts == {"Attention": 93, "Conv": 33, "ConvTranspose": 14, "Gemm": 14}


@pytest.mark.usefixtures("exact_f32")
@pytest.mark.parametrize("name", sorted(CASES))
def test_outputs(name, device, request):
    if (name, device) == ("Conv2d_no_bias", "cuda"):
        reason = (
            "terms of 2.2 in all cancel to 9e-5, and tensor cores, which truncate, are 2.2e-7 off; ONNX allows 1.9e-7"
        )
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    case, graph, inputs, outputs = CASES[name]
    with fusium.engines(disable=["reference"]):
        values = run(graph, inputs, device)
    for output, expected in zip(graph.output, outputs, strict=True):
        if output.name != "qk_matmul_output":  # Fused attention never holds the scores.
            result = values[output.name].cpu()
            assert result.dtype == getattr(torch, expected.dtype.name)
            # ONNX's f16 outputs are themselves up to 1e-3 from exact, and tensor cores take rounded weights.
            rtol = 2**-9 if result.dtype == torch.float16 and device == "cuda" else case.rtol
            Runner.assert_similar_outputs([expected], [result.float().numpy().astype(expected.dtype)], rtol, case.atol)
