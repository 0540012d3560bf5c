"""Plain torch.compile under the drop-in."""

import json

import pytest
import torch
from dropin import served, with_gradients
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch.nn import functional

import fusium.torch

pytestmark = pytest.mark.usefixtures("exact_f32")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8, bias=False)
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(tensor, 0.5, 2)

    def forward(self, x):
        x = functional.relu(self.norm(self.conv(functional.pad(x, (0, 2, 1, 1)))) + x)
        tokens = x.permute(0, 2, 3, 1)
        tokens = functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True).contiguous()
        return x, self.down(functional.gelu(self.up(tokens))) + tokens


def fused(function, *inputs):
    """Returns the layers' options and the elementwise operators in Inductor's graph, and the graph's result."""
    graphs = []

    def interpret(module, example_inputs, **_):
        with torch._inductor.virtualized.V.set_fake_mode(torch._guards.detect_fake_mode(example_inputs)):
            post_grad_passes(module, is_inference=True)
        graphs.append(module.graph)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    def backend(module, example_inputs):
        return compile_fx(module, example_inputs, inner_compile=interpret)

    with fusium.torch.enabled(strict=True), torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        result = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    calls = [node for node in graphs[0].nodes if node.op == "call_function"]
    layers = [node.args[-1] for node in calls if node.target is torch.ops.fusium.layer.default]
    return layers, {node.target for node in calls if torch.Tag.pointwise in getattr(node.target, "tags", ())}, result


ACTIVATIONS = [
    *(getattr(functional, name) for name in ("relu", "relu6", "gelu", "silu", "mish", "hardswish", "hardsigmoid")),
    *(functional.softplus, torch.sigmoid, torch.tanh),
    lambda y: functional.gelu(y, approximate="tanh"),
    lambda y: 0.5 * y * (1.0 + torch.tanh(0.7978845608028654 * (y + 0.044715 * torch.pow(y, 3.0)))),
    lambda y: functional.leaky_relu(y, 0.3),
    lambda y: functional.elu(y, 0.7),
    functional.elu,
    lambda y: y * torch.sigmoid(y),
    lambda y: (y / 4 - 1).relu() ** 2,
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=str)
def test_activations_fuse(dtype, tolerance):
    def function(x, weights):
        return [activation(functional.linear(x, w)) for activation, w in zip(ACTIVATIONS, weights, strict=True)]

    inputs = torch.randn(2, 5, 8, dtype=dtype), [torch.randn(6, 8, dtype=dtype) for _ in ACTIVATIONS]
    layers, elementwise, results = fused(function, *inputs)
    assert (len(layers), elementwise) == (len(ACTIVATIONS), set())
    torch.testing.assert_close(results, function(*inputs), rtol=tolerance, atol=tolerance)


def test_padding_batch_norm_and_residuals_fuse():
    model, x = Network().eval(), torch.randn(2, 8, 6, 8)
    layers, _, results = fused(model, x)
    steps = [[op[0] for op in json.loads(layer)[0]] for layer in layers]
    assert steps == [["mul", "add", "add", "relu"], ["gelu"], ["add"]]
    assert json.loads(layers[0])[1][1:3] == [[1, 0], [1, 2]]
    torch.testing.assert_close(results, model(x), rtol=1e-4, atol=1e-4)


def test_what_is_needed_elsewhere_or_broadcasts_the_result_is_not_fused():
    def function(x, a, b, c, d):
        y, z = x @ a, x @ b
        return y, y.relu(), functional.silu(z) + z.sigmoid(), x @ c + x[:, None], x - x @ d

    inputs = torch.randn(5, 4, 4).unbind()
    layers, _, results = fused(function, *inputs)
    assert [json.loads(layer)[0] for layer in layers] == [[]] * 4
    torch.testing.assert_close(results, function(*inputs))


def test_inductor_runs_it_frozen_with_dynamic_shapes(device):
    model = fusium.torch.freeze(Network().eval().to(device))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    inputs = [torch.randn(shape, device=device) for shape in ((2, 8, 6, 9), (3, 8, 5, 12))]
    with fusium.torch.enabled(strict=True), torch.inference_mode():
        results = [compiled(inputs[0])]
        with torch.compiler.set_stance("fail_on_recompile"):
            results.append(compiled(inputs[1]))
    torch.testing.assert_close(results, list(map(model, inputs)), rtol=1e-4, atol=1e-4, check_stride=True)
    assert served() == {"conv": 2, "linear": 4, "sdpa": 2}


def test_inductor_trains_it(device):
    model, x = Network().eval().to(device), torch.randn(2, 8, 6, 8, device=device, requires_grad=True)
    with fusium.torch.enabled(strict=True):
        results = with_gradients(torch.compile(model, fullgraph=True)(x)[1], x, *model.parameters())
    torch.testing.assert_close(results, with_gradients(model(x)[1], x, *model.parameters()), rtol=1e-3, atol=1e-3)
    assert served() == {"conv": 1, "conv_backward": 2, "linear": 4, "linear_backward": 2, "sdpa": 1}


def test_compiled_code_follows_enabling_and_disabling_and_keeps_the_users_pass():
    seen = []
    compiled, x = torch.compile(lambda x: x @ x), torch.randn(8, 8)
    for _ in range(2):
        compiled(x)
        with fusium.torch.enabled(strict=True):
            compiled(x)
    assert served() == {"linear": 2}
    with config.patch(post_grad_custom_pre_pass=seen.append):
        with fusium.torch.enabled(strict=True):
            compiled(x)
        assert (len(seen), config.post_grad_custom_pre_pass) == (1, seen.append)


def test_dynamo_does_not_enter_the_drop_in_from_code_that_it_skips():
    @torch.compiler.disable(recursive=False)
    def step(x):
        functional.scaled_dot_product_attention(functional.linear(x, x), x, x).sum().backward()

    counters.clear()
    with fusium.torch.enabled(strict=True):
        torch.compile(lambda x: step(x + 1), backend="eager")(torch.randn(4, 4, requires_grad=True))
    assert served() == {"linear": 1, "linear_backward": 2, "sdpa": 1}
    assert len(counters["graph_break"]) == 1  # At the call of `step`.
