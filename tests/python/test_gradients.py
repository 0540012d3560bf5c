"""Autograd through fusium.linear and fusium.conv, against PyTorch's in f64."""

import pytest
import torch
from formulas import DTYPES, relative_error
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_linear_conv import UNARY, convolution, draw_convolution, layer
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import fusium

BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
}


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def gradients(function, inputs, device="cpu", dtype=torch.float64):
    """Those of all inputs, in f64 on the CPU, for a dy that every type holds exactly."""
    leaves = [tensor.detach().to(device, dtype).requires_grad_() for tensor in inputs]
    y = function(*leaves)
    dy = torch.randint(-8, 9, y.shape, generator=torch.Generator().manual_seed(1)) / 8
    return [gradient.cpu().double() for gradient in torch.autograd.grad(y, leaves, dy.to(y))]


def assert_same_gradients(function, formula, inputs, device):
    """The reference in f64, and the device's engines in f32."""
    exact = gradients(formula, inputs)
    with fusium.engines("reference"):
        torch.testing.assert_close(gradients(function, inputs), exact, rtol=1e-7, atol=1e-11)
    for result, expected in zip(gradients(function, inputs, device, torch.float32), exact, strict=True):
        assert relative_error(result, expected) < 3e-6


@settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_convolutions_gradients_are_pytorchs(device, data):
    x, weight, options, y = draw_convolution(data)
    inputs = x, weight, torch.randn(y.shape[1])
    assert_same_gradients(lambda *t: fusium.conv(*t, **options), lambda *t: convolution(*t, **options), inputs, device)


@pytest.mark.parametrize("op", UNARY, ids=str)
def test_each_unary_derivative_with_its_corners(device, op):
    x = torch.arange(-72, 73)[:, None] / 8
    inputs = x.abs() + 0.125 if op in ("log", "sqrt") else x, torch.ones(1, 1)

    def only_x(function):
        return lambda x: function(x, inputs[1].to(x))

    function, formula = only_x(lambda x, w: fusium.linear(x, w, post=[op])), only_x(lambda x, w: UNARY[op](x @ w))
    assert_same_gradients(function, formula, inputs[:1], device)


@pytest.mark.parametrize("first", [[], ["abs"]], ids=["first", "second"])
@pytest.mark.parametrize("name", BINARY)
def test_each_binary_derivative_with_a_broadcast_operand_and_ties(device, name, first):
    def formula(x, weight, other):
        y = x @ weight.T
        return BINARY[name](y.abs() if first else y, -2 * other)

    inputs = [torch.randint(-2, 3, shape) for shape in ((3, 20, 2), (9, 2))] + [torch.randint(1, 3, (20, 1)) - 1.5]
    assert_same_gradients(lambda x, w, o: fusium.linear(x, w, post=[*first, (name, o, -2)]), formula, inputs, device)


def chain(x, weight, bias, residual, gate):
    return fusium.linear(x, weight, bias, post=[("add", residual, 2), "relu", "sqrt", ("mul", gate), "gelu"])


def plain_chain(x, weight, bias, residual, gate):
    return functional.gelu((functional.linear(x, weight, bias) + 2 * residual).relu().sqrt() * gate)


def chain_inputs():
    """Small integers, so that no rounding moves a value across relu's corner."""
    return [(2 * tensor).round() for tensor in (*layer(), torch.randn(50, 40))] + [(4 * torch.randn(40)).round() / 16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_chain_keeps_the_accuracy_rule(device, dtype):
    inputs = chain_inputs()
    results, plain = (gradients(function, inputs, device, dtype) for function in (chain, plain_chain))
    for result, rounded, exact in zip(results, plain, gradients(plain_chain, inputs), strict=True):
        assert relative_error(result, exact) <= max(2 * relative_error(rounded, exact), 3e-6)


@pytest.mark.parametrize(
    ("post", "trained", "kept"),
    [
        (["gelu"], False, 1),
        (["add", "relu"], True, 0),
        (["relu", "sqrt"], False, 1),
        (["relu", "add"], True, 1),
        (["div", "mul"], False, 0),
        (["silu", "mul"], True, 2),
    ],
    ids=str,
)
def test_the_forward_pass_is_one_call_that_keeps_only_what_is_needed(device, post, trained, kept):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
            results = operator(*arguments, **keywords or {})
            if not operator.is_view:
                calls.append((operator.name(), len(results)))
            return results

    def formula(x, weight, operand):
        y = x @ weight.T
        for name in post:
            y = BINARY[name](y, operand) if name in BINARY else UNARY[name](y)
        return y

    x, weight, _, operand = chain_inputs()[:4]
    inputs = x, weight, operand.abs() + 1
    leaves, calls = [tensor.to(device).requires_grad_(i < 2 or trained) for i, tensor in enumerate(inputs)], []
    with Calls():
        y = fusium.linear(*leaves[:2], post=[(name, leaves[2]) if name in BINARY else name for name in post])
    assert calls == [("fusium::weighted", 1 + kept)]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in leaves]
    y.sum().backward()
    formula(*exact).sum().backward()
    for leaf, expected in zip(leaves[: 2 + trained], exact, strict=False):
        assert relative_error(leaf.grad.cpu(), expected.grad) < 3e-6


def test_training_and_inference_give_the_same_result(device):
    inputs = [tensor.to(device, torch.bfloat16) for tensor in chain_inputs()]
    assert torch.equal(chain(*inputs), chain(inputs[0].requires_grad_(), *inputs[1:]))


def test_a_compiled_model_has_the_same_gradients(device):
    def model(image, kernel, *rest):
        x = fusium.conv(image, kernel, padding=[(1, 0)], stride=2, post=["silu"])
        return chain(x, *rest)

    inputs = torch.randn(3, 8, 144), torch.randn(50, 8, 3), *chain_inputs()[1:]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results, expected = (gradients(function, inputs, device, torch.float32) for function in (compiled, model))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_the_operators_describe_their_results_truly(device):
    x, weight = torch.randn(2, 9, 9, 4, device=device).movedim(-1, 1), torch.randn(6, 4, 3, 3, device=device)
    dy, geometry = fusium.conv(x, weight), ([1], [0], [0], [1], [0], 1, False)
    fusium.conv(x.requires_grad_(), weight)  # Registers them.
    checks = "test_schema", "test_faketensor"
    arguments = dy, x.detach(), weight, [True] * 3, *geometry
    torch.library.opcheck(torch.ops.fusium.weighted_backward, arguments, test_utils=checks)
    arguments = x.detach(), weight, None, "gelu:0", [], [], *geometry, x.dtype, [0]
    torch.library.opcheck(torch.ops.fusium.weighted, arguments, test_utils=checks)


@pytest.mark.parametrize("shape", [(72,), (0, 72), (2, 3, 2, 3, 2, 72)], ids=str)
def test_linear_takes_any_leading_dimensions(device, shape):
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    assert_same_gradients(fusium.linear, functional.linear, (x, *layer()[1:]), device)


def test_two_sided_padding_without_a_batch(device):
    def formula(x, weight):
        return functional.conv2d(functional.pad(x, (1, 1, 4, 0)), weight)

    inputs = torch.randn(4, 9, 8), torch.randn(6, 4, 3, 2)
    assert_same_gradients(lambda x, w: fusium.conv(x, w, padding=[(4, 0), 1]), formula, inputs, device)


def test_accumulate_passes_a_gradient_to_what_out_held(device):
    def function(x, weight, old):
        return fusium.linear(x, weight, post=[("accumulate", 0.5), "tanh"], out=old * 1)

    inputs = layer()[0] / 8, layer()[1], torch.randn(3, 50, 40)
    assert_same_gradients(function, lambda x, w, old: (x @ w.T + 0.5 * old).tanh(), inputs, device)


def test_a_constant_weight_and_the_gradient_of_a_sum(device):
    x, weight, _ = layer(device)
    fusium.linear(x.requires_grad_(), fusium.constant(weight)).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))


def test_a_graph_chains_the_backward_nodes():
    x, weight, _ = (tensor.double() for tensor in layer())
    z, dy = x @ weight.T, torch.randn(3, 50, 40, dtype=torch.float64)
    graph = fusium.Graph()
    inputs = {graph.input(name, like=array): array for name, array in {"dy": dy, "z": z, "x": x, "w": weight}.items()}
    dy_in, z_in, x_in, weight_in = inputs
    dweight = graph.linear_backward(graph.unary_backward("tanh", dy_in, z_in), x_in, weight_in)[1]
    graph.output(dweight)
    result = torch.empty_like(weight)
    graph.build("cpu").execute({**inputs, dweight: result})
    torch.testing.assert_close(result, torch.einsum("bln,blk->nk", dy / z.cosh() ** 2, x))


def test_a_layer_traced_for_inference_runs_but_has_no_gradient():
    x, weight, _ = layer()
    traced = make_fx(lambda x, w: fusium.linear(x, w, post=["gelu"]), tracing_mode="fake")(x, weight)
    y = traced(x, weight.requires_grad_())
    assert torch.equal(y, fusium.linear(x, weight, post=["gelu"]))
    with pytest.raises(fusium.Error, match="traced without these gradients"):
        y.sum().backward()


def test_forward_mode_is_refused():
    x, weight, _ = layer()
    with forward_ad.dual_level(), pytest.raises(fusium.Error, match="'x' needs a gradient in forward mode"):
        fusium.linear(forward_ad.make_dual(x, x), weight)


@pytest.mark.parametrize(
    ("weight", "post", "message"),
    [
        (None, [], "'weight' is a NoneType"),
        (torch.ones(4, 3), ["tanh", ("mul", torch.ones(5, 2, 4))], "does not broadcast to the result's shape"),
        (torch.ones(4, 3), ["tanh", ("mul", torch.ones(4), 1, 2)], "mul is given 2 parameter"),
    ],
)
def test_bad_arguments_are_named_under_autograd_too(weight, post, message):
    with pytest.raises(fusium.Error, match=message):
        fusium.linear(torch.ones(2, 3, requires_grad=True), weight, post=post)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "outputs"), [(16384, 768), (512, 4096)])  # The sum is split, and is not.
def test_a_large_weights_gradient(rows, outputs):
    x, dy = (torch.randn(rows, size, device="cuda").half() for size in (1024, outputs))
    weight = torch.randn(outputs, 1024, device="cuda").half().requires_grad_()
    (gradient,) = torch.autograd.grad(fusium.linear(x, weight), weight, dy)
    assert relative_error(gradient, dy.double().T @ x.double()) < 2**-11
