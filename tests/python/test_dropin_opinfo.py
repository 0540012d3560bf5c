"""PyTorch's own samples of the operators, served by the drop-in. docs/testing.md has the counts."""

import functools

import pytest
import torch
from dropin import served
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import fusium
import fusium.torch

pytestmark = [pytest.mark.usefixtures("exact_f32"), pytest.mark.filterwarnings("ignore:Using padding='same'")]

CONV, LINEAR = {"conv", "conv_backward"}, {"linear", "linear_backward"}
# How many samples PyTorch 2.11 has, and what must be served for each.
SUITES = {
    "scaled_dot_product_attention": (25, {"sdpa"}),
    "multi_head_attention_forward": (192, {"sdpa", *LINEAR}),
    "linear": (18, LINEAR),
    "addmm": (12, {"linear"}),
    "conv1d": (10, CONV),
    "conv2d": (30, CONV),
    "conv3d": (20, CONV),
    "conv_transpose1d": (10, CONV),
    "conv_transpose2d": (12, CONV),
    "conv_transpose3d": (10, CONV),
}
# As fractions of a result's largest element. Attention rounds its weights too, and gets twice as much.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
# A GPU compiles kernels for most samples, so each test takes only a few, and `pytest -n` can share them out.
PARTS = 5
STOCK_ATTENTION = functional.scaled_dot_product_attention


@functools.cache
def infos_of(name):
    # The import forbids every later change to torch.backends' flags, unless that is undone.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db  # noqa: PLC0415 (it takes seconds)
    return [info for info in op_db if info.name.removeprefix("nn.functional.") == name]


@functools.cache
def samples_of(name, dtype):
    """Returns the arguments of each, on the CPU."""
    samples = [sample for info in infos_of(name) for sample in info.sample_inputs("cpu", dtype)]
    # With weights to return, multi-head attention would not call scaled_dot_product_attention.
    more = {"need_weights": False} if name.startswith("multi_head") else {}
    calls = [((sample.input, *sample.args), sample.kwargs | more) for sample in samples]
    # Elements of up to 9 saturate the softmax, which leaves gradients that are nothing but rounding.
    return tree_map_only(torch.Tensor, lambda tensor: tensor / 8, calls) if "attention" in name else calls


def attention_with_fusiums_mask(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Is PyTorch's, but drops the weights that Fusium would. An identity matrix for V shows the weights."""
    if not dropout_p:
        return STOCK_ATTENTION(q, k, v, attn_mask, 0.0, is_causal, **options)
    identity = torch.eye(k.shape[-2], device=q.device)
    weights = STOCK_ATTENTION(
        q, k, identity.to(q.dtype).expand(*k.shape[:-1], -1), attn_mask, 0.0, is_causal, **options
    )
    kept = fusium.sdpa(identity.new_zeros(weights.shape), identity, identity, dropout=dropout_p) != 0
    return weights * kept / (1 - dropout_p) @ v


def evaluate(name, sample, device, dtype):
    """Returns the output, and the gradient of every tensor."""
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device, dtype, copy=True).requires_grad_(), sample)
    torch.manual_seed(1)
    output = tree_leaves(getattr(torch if name == "addmm" else functional, name)(*args, **kwargs))[0]
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    dy = torch.randn(output.shape).bfloat16().to(output)  # It is the same in every type.
    return output.detach(), *torch.autograd.grad(output, inputs, dy)


def layout(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in SUITES for dtype in TOLERANCES if dtype == torch.float32 or "multi_head" not in name],
    ids=str,
)
def test_results_and_gradients(name, dtype, part, device, monkeypatch):
    least, operations = SUITES[name]
    count = len(samples_of(name, dtype))
    assert count >= least
    first = count * part // PARTS
    samples = samples_of(name, dtype)[first : count * (part + 1) // PARTS]

    results = []
    with fusium.torch.enabled(strict=True), fusium.engines(disable=["reference"]):
        for sample in samples:
            fusium.torch.reset_stats()
            results.append(evaluate(name, sample, device, dtype))
            assert served().keys() >= operations

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention_with_fusiums_mask)
    tolerance = TOLERANCES[dtype] * (2 if "attention" in name else 1)
    for index, (sample, ours) in enumerate(zip(samples, results, strict=True), first):
        for result, exact in zip(ours, evaluate(name, sample, device, torch.float64), strict=True):
            limit = tolerance * float(exact.abs().max()) if exact.numel() else 0
            assert result.dtype == dtype
            torch.testing.assert_close(result.double(), exact, rtol=0, atol=limit, msg=f"sample {index}: {{}}".format)
        if "attention" not in name:  # There, layouts differ between PyTorch's own backends.
            assert list(map(layout, ours)) == list(map(layout, evaluate(name, sample, device, dtype))), index


@pytest.mark.parametrize(("name", "refused"), [("conv1d", 6), ("conv2d", 5), ("conv3d", 5)])
def test_errors(name, refused, device):
    """Fusium refuses those that reach it. PyTorch raises for the others before it dispatches a convolution."""
    (info,) = infos_of(name)
    cases = list(info.error_inputs(device))
    with fusium.torch.enabled():
        for case in cases:
            sample = case.sample_input
            with pytest.raises(case.error_type, match=case.error_regex):
                info(sample.input, *sample.args, **sample.kwargs)
    assert (len(cases), fusium.torch.stats().handed_back.total(), served()) == (10, refused, {})
