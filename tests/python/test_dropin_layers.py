"""The drop-in's linear layers and convolution, beside stock PyTorch."""

import contextlib
import gc
import logging
import weakref

import pytest
import torch
from dropin import assert_like_stock, served, with_gradients
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fusium
import fusium.torch
from fusium.torch import _dropin, _frozen

pytestmark = pytest.mark.usefixtures("exact_f32")
LAST = torch.channels_last


def small_network(device="cpu"):
    layers = nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), nn.Linear(8, 16)
    return nn.Sequential(*layers).to(device), torch.randn(2, 8, 8, 8, device=device)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_serves_a_network(device, mode):
    model, x = small_network(device)
    with mode():
        assert_like_stock(lambda: model(x))
    assert served() == {"conv": 1, "linear": 1}


@pytest.mark.parametrize(
    ("x", "weight", "bias"),
    [((8,), (4, 8), (4,)), ((2, 3, 8), (4, 8), None), ((3, 8), (8,), None), ((0, 8), (4, 8), (4,))],
    ids=str,
)
def test_linear_and_its_gradients(x, weight, bias):
    inputs = [torch.randn(shape, requires_grad=True) for shape in (x, weight, bias) if shape]
    assert_like_stock(lambda: with_gradients(functional.linear(*inputs), *inputs))
    assert served() == {"linear": 1, "linear_backward": len(inputs)}


@pytest.mark.parametrize("trained", [0, 1])
def test_linear_keeps_only_what_its_gradient_needs(device, trained):
    def call():
        inputs = [torch.randn(16, 8, device=device, requires_grad=i == trained) for i in range(2)]
        operands = [tensor * 1 for tensor in inputs]
        y = functional.linear(*operands).relu_()
        operands[trained].zero_()
        return with_gradients(y, *inputs)

    assert_like_stock(call)


def test_a_backward_pass_may_come_after_the_block():
    model, x = small_network()
    with fusium.torch.enabled(strict=True):
        y = model(x)
    torch.testing.assert_close(with_gradients(y, *model.parameters()), with_gradients(model(x), *model.parameters()))


@pytest.mark.parametrize(("added", "options"), [((16,), {}), ((5, 1), {"beta": 0.5, "alpha": -2})], ids=str)
def test_addmm(device, added, options):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in (added, (5, 8), (8, 16))]
    assert_like_stock(lambda: with_gradients(torch.addmm(*inputs, **options), *inputs))
    assert served() == ({"linear": 1} if options else {"linear": 1, "linear_backward": 3})


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, groups=2), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 4, (2, 3), padding="same", dilation=2, groups=4), (4, 7, 8)),
        (lambda: nn.Conv2d(4, 6, 3), (0, 4, 7, 8)),
        (lambda: nn.Conv3d(2, 4, 2, bias=False), (2, 2, 4, 5, 6)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5, 6)),
    ],
)
def test_convolution_and_its_gradients(layer, shape):
    model, x = layer(), torch.randn(shape, requires_grad=True)
    assert_like_stock(lambda: with_gradients(model(x), x, *model.parameters()))
    assert served() == {"conv": 1, "conv_backward": 1 + len(list(model.parameters()))}


@pytest.mark.parametrize(("x_last", "weight_last"), [(False, False), (True, False), (False, True)])
def test_convolution_lays_its_results_out_as_pytorch_does(device, x_last, weight_last):
    x, weight = (
        torch.randn(shape, device=device).to(memory_format=LAST if last else torch.contiguous_format).requires_grad_()
        for shape, last in (((2, 8, 8, 8), x_last), ((8, 8, 3, 3), weight_last))
    )
    assert_like_stock(lambda: with_gradients(torch.conv2d(x, weight, padding=1), x, weight), tolerance=1e-3)


def test_a_convolutions_layout_follows_pytorchs_choice_of_library(monkeypatch):
    x, weight = torch.randn(2, 8, 4, 6, 6).to(memory_format=torch.channels_last_3d), torch.randn(8, 8, 3, 3, 3)
    strides = set()
    for enabled in (True, False, True):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        assert_like_stock(lambda: torch.conv3d(x, weight), tolerance=1e-3)
        strides.add(torch.conv3d(x, weight).stride())
    assert len(strides) == 1 + torch.backends.mkldnn.is_available()


def test_convolutions_that_differ_only_in_their_options_do_not_share_a_plan():
    x, weight = torch.randn(1, 4, 9, 9), torch.randn(4, 4, 3, 3)
    for options in ({}, {"stride": (1, 2)}, {"stride": (2, 1)}, {"padding": (1, 2)}, {"dilation": (1, 2)}):
        assert_like_stock(lambda options=options: torch.conv2d(x, weight, **options), tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 9), (48, 67), (120, 480), (1024, 19), (1030, 19)])
def test_a_convolution_of_one_pixel(inputs, outputs, dtype):
    model, x = nn.Conv2d(inputs, outputs, 1, dtype=dtype), torch.randn(1, inputs, 1, 1, dtype=dtype)
    assert_like_stock(lambda: model(x), **({} if dtype == torch.float32 else {"tolerance": 2e-2}))


def test_autocast(device):
    model, x = small_network(device)
    with torch.autocast(device, torch.bfloat16):
        assert_like_stock(lambda: model(x), tolerance=2e-2)
    assert served() == {"conv": 1, "linear": 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    model, x = small_network(device)

    def call():
        model.zero_grad()
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_like_stock(call, tolerance=1e-3)
    assert served() == {"conv": 2, "linear": 2, "conv_backward": 3, "linear_backward": 3}


@pytest.mark.gpu
def test_side_streams_and_cuda_graphs():
    model, x = small_network("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with fusium.torch.enabled(strict=True), torch.no_grad():
        model(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            aside = model(x.neg_())
        stream.synchronize()
        with torch.cuda.graph(graph):
            replayed = model(x)
        x.neg_()
        graph.replay()
    torch.testing.assert_close((aside, replayed), (model(-x), model(x)), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_follows_pytorchs_tf32_settings():
    model, x = small_network("cuda")
    with fusium.torch.enabled(strict=True), torch.no_grad():
        exact = model[0](x)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            rounded = model[0](x)
    assert 1e-5 < (rounded - exact).norm() / exact.norm() < 2e-3


def second_derivative(model, x):
    (dx,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), list(model.parameters()))


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def traced(model, x):
    return torch.jit.trace(model, x, check_trace=False)(x + 1)


def exported(model, x):
    program = torch.export.export(model, (x,)).run_decompositions()
    assert "fusium" not in str(program.graph)
    return program.module()(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "call",
    [
        second_derivative,
        tangent,
        traced,
        exported,
        lambda model, x: torch.vmap(model)(x[:, None]),
        lambda model, x: torch.func.jacrev(lambda t: model(t).sum((1, 2, 3)))(x),
        lambda model, x: torch.autograd.functional.jacobian(lambda t: model(t).sum((1, 2, 3)), x, vectorize=True),
        lambda model, x: model(TwoTensor(x, -x)).b,
        lambda model, x: torch.conv2d(x * 1j, model[0].weight * (1 + 1j)),
        lambda model, x: model[2](torch.nested.nested_tensor([x[0, 0], x[0, 1, :3]], layout=torch.jagged)).values(),
        lambda model, x: functional.linear(x[0, 0].to_sparse(), model[2].weight),
        lambda model, x: functional.linear(x[0, 0], model[2].weight, x[0, 0, :, :1]),
        lambda model, x: functional.linear(x.long(), x[0, 0].long()),
        lambda model, x: torch.addmm(x[0, 0], x[0, 1] / 0, x[0, 2], alpha=0),
        lambda model, x: torch.autograd.grad(model[2](x[0, 0]), model[2].weight, torch.eye(8, 16).to_sparse()),
    ],
)
def test_what_works_in_stock_pytorch_still_does(call):
    model, x = small_network()
    assert_like_stock(lambda: call(model, x), strict=False)


def test_complex_layers_are_handed_back_with_the_reason():
    x, weight = (torch.randn(3, 3, dtype=torch.cfloat, requires_grad=True) for _ in range(2))
    assert_like_stock(lambda: with_gradients(functional.linear(x, weight).abs(), x, weight), strict=False)
    ((reason, count),) = fusium.torch.stats().handed_back.items()
    assert ("complex" in reason, count, served()) == (True, 1, {})
    with fusium.torch.enabled(strict=True), pytest.raises(fusium.Error, match="complex"):
        functional.linear(x, weight)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.linear(x, torch.ones(4, 5)),
        lambda x: functional.linear(x, torch.ones(4, 6).double()),
        lambda x: functional.linear(x, torch.ones(4, 6), torch.ones(4).half()),
        lambda x: functional.linear(x, torch.ones(4, 6), torch.ones(5)),
        lambda x: torch.addmm(torch.ones(4), x, torch.ones(6, 4)),
        lambda x: torch.conv2d(x, torch.ones(4, 2, 3, 3)),
        lambda x: torch.conv2d(x, torch.ones(4, 3, 7, 7)),
        lambda x: torch.conv2d(x, torch.ones(4, 3, 3, 3), stride=0),
        lambda x: torch.conv2d(x, torch.ones(4, 3, 3, 3), torch.ones(4).half()),
        lambda x: torch.conv2d(x, torch.ones(4, 3, 3, 3), torch.ones(5)),
        lambda x: torch.conv_transpose2d(x, torch.ones(3, 3, 3, 3), output_padding=2),
    ],
)
def test_bad_calls_raise_pytorchs_own_errors(call):
    x = torch.ones(2, 3, 6, 6)
    with pytest.raises(RuntimeError) as stock:
        call(x)
    with fusium.torch.enabled(), pytest.raises(RuntimeError) as ours:
        call(x)
    assert (ours.type, str(ours.value)) == (stock.type, str(stock.value))


@pytest.mark.parametrize("masks", ["none", "padding", "both"])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_multi_head_attention(masks, need_weights, training):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).train(training), torch.randn(3, 5, 16)
    padding = None if masks == "none" else torch.arange(5) >= torch.tensor([[5], [2], [4]])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1) if masks == "both" else None
    with torch.set_grad_enabled(training):
        assert_like_stock(lambda: layer(x, x, x, padding, need_weights, future))
    assert (served()["linear"], served()["sdpa"]) == (2, 0 if need_weights else 1)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_fast_path_of_an_encoder_layer(activation):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True).eval()
    x, padding = torch.randn(3, 5, 16), torch.arange(5) >= torch.tensor([[5], [2], [4]])
    with torch.no_grad():
        assert_like_stock(lambda: layer(x, src_key_padding_mask=padding))
    assert served() == {"linear": 4, "sdpa": 1}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_nested_tensors_are_handed_back(mode):
    layer, attention = nn.Linear(8, 8), nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)

    def call():
        x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)])
        heads = layer(x).view(2, -1, 2, 4).transpose(1, 2).contiguous()
        o = functional.scaled_dot_product_attention(heads, heads, heads).to_padded_tensor(0)
        gradients = with_gradients(o, layer.weight) if o.requires_grad else o
        return gradients, attention(x, x, x, need_weights=False)[0].unbind()

    with mode():
        assert_like_stock(call, strict=False)
    reasons = [reason.split(":")[0] for reason in fusium.torch.stats().handed_back if "nested" in reason]
    assert reasons == ["linear", "scaled_dot_product_attention", "_native_multi_head_attention"]


def at_an_odd_address(tensor):
    memory = bytearray(1) + tensor.detach().view(torch.uint8).numpy().tobytes()
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (functional.linear, [(1, 70), (90, 70), (90,)]),
        (functional.linear, [(50, 70), (90, 70), (90,)]),
        (torch.addmm, [(90,), (2, 70), (70, 90)]),
        (torch.conv2d, [(2, 32, 18, 18), (32, 32, 3, 3), (32,)]),
        (lambda *inputs: torch.conv2d(*inputs, groups=32), [(2, 32, 18, 18), (32, 1, 3, 3), (32,)]),
    ],
)
def test_tensors_mapped_from_a_file_may_lie_anywhere(function, shapes, dtype):
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    with fusium.torch.enabled(strict=True):
        assert torch.equal(function(*map(at_an_odd_address, inputs)), function(*inputs))


def test_a_result_may_not_lie_at_an_odd_address():
    x = torch.ones(3, 3)
    with pytest.raises(fusium.Error, match="alignment 1; expected at least 4 bytes"):
        fusium.linear(x, x, out=at_an_odd_address(x))


def test_a_weight_is_read_anew_unless_it_is_frozen():
    model, x = small_network()
    assert_like_stock(lambda: model(x))
    for parameter in model.parameters():
        parameter.data.mul_(2)
    assert_like_stock(lambda: model(x))


def test_freezing_packs_once_and_follows_counted_changes(device):
    model, x = small_network(device)
    assert fusium.torch.freeze(model) is model
    assert_like_stock(lambda: model(x))
    (constant,) = _frozen.FROZEN[model[0].weight.data_ptr()]._constants.values()
    assert constant.packed_bytes > 0
    model.load_state_dict(small_network()[0].state_dict())
    assert_like_stock(lambda: model(x))
    model.requires_grad_()[0].weight.data.neg_()
    assert_like_stock(lambda: model(x))
    model = None
    gc.collect()
    assert not _frozen.FROZEN


def test_weights_whose_changes_are_not_counted_are_not_frozen(caplog):
    with torch.inference_mode():
        model, x = small_network()
        fusium.torch.freeze(model)
        assert_like_stock(lambda: model(x))
        model.load_state_dict(small_network()[0].state_dict())
        assert_like_stock(lambda: model(x))
    assert "2 weight(s) are not frozen" in caplog.text


def test_frozen_weights_that_are_tied_by_their_data_follow_each_other():
    (model, x), other = small_network(), nn.Conv2d(8, 8, 3)
    other.weight.data = model[0].weight.data
    fusium.torch.freeze(nn.ModuleList([model, other]))
    for weight in (model[0].weight, other.weight, other.weight):
        assert_like_stock(lambda: model(x))
        weight.neg_()


def test_a_frozen_weight_that_moves_leaves_nothing_behind():
    model, x = small_network()
    fusium.torch.freeze(model)
    assert_like_stock(lambda: model(x))
    old = model[0].weight.detach()
    frozen = weakref.ref(_frozen.FROZEN[old.data_ptr()])
    model.double()
    old.data.neg_()  # As if another tensor had taken the address.
    assert_like_stock(lambda: torch.conv2d(x, old, model[0].bias.float(), padding=1))
    fusium.torch.freeze(model)
    assert frozen() is None


def test_only_the_chosen_operations_are_taken_and_all_are_restored():
    operators = [route.operator.name() for routes in _dropin._ROUTES.values() for route in routes]
    tables = list(map(torch._C._dispatch_dump_table, operators))
    model, x = small_network()
    with fusium.torch.enabled(["conv"]):
        model(x)
    fusium.torch.enable()
    fusium.torch.disable()
    assert served() == {"conv": 1}
    assert tables == list(map(torch._C._dispatch_dump_table, operators))


def test_an_untimed_device_is_left_alone_unless_forced(monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
    model, x = small_network()
    for force in (False, False, True):
        with caplog.at_level(logging.WARNING, "fusium"), fusium.torch.enabled(force=force):
            model(x)
        assert served().total() == 2 * force
    assert sum("SVE256" in message for message in caplog.messages) == 1
