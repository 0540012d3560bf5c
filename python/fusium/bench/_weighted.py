"""The cases of linear layers and convolution. Weights are constants, for the peers too where they can pack them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fusium
from fusium._cases import Case
from fusium.bench import _outside, _turns
from fusium.bench._workloads import DTYPES, Call, Check, Contender, Inputs, error_and_limit

_SAMPLED_ROWS = 256
_BINARY = ("add", "mul")


def to_tf32(tensor: Tensor) -> Tensor:
    """Rounds f32 to TF32."""
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Weighted:
    """A Benchmark. Its inputs are x, the weight, the bias if there is one, and the operands of the post-ops."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.dtype = case.choice("dtype", DTYPES)
        self.post: list[str] = case["post"]
        self.count = 3 if case["bias"] else 2
        self.spatial = len(case["size"]) if case["op"] == "conv" else 0
        self.options = {key: case[key] for key in ("stride", "padding", "dilation", "groups") if self.spatial}
        self.transposed = bool(self.spatial and case["transposed"])
        self.last = bool(self.spatial and case.choice("layout", {"channels_first": False, "channels_last": True}))
        self.tf32 = case.fields.get("math") == "tf32" and device.type == "cuda"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.tf32
        torch.backends.cudnn.benchmark = True

    def _random(self, *shape: int) -> Tensor:
        if self.last and len(shape) > 1:
            return torch.randn(shape[0], *shape[2:], shape[1], dtype=self.dtype, device=self.device).movedim(-1, 1)
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def make_inputs(self) -> Inputs:
        case = self.case
        if self.spatial:
            channels = case["out_channels"]
            x = self._random(case["batch"], case["in_channels"], *case["size"])
            first, second = (case["in_channels"], channels) if self.transposed else (channels, case["in_channels"])
            weight = self._random(first, second // case["groups"], *[case["kernel"]] * self.spatial)
        else:
            channels = case["n"]
            x, weight = self._random(case["m"], case["k"]), self._random(channels, case["k"])
        weight *= (weight.numel() / channels) ** -0.5
        shape = self._product(x.to("meta"), weight.to("meta")).shape
        bias = [self._random(channels)] if case["bias"] else []
        return x, weight, *bias, *(self._random(*shape) for op in self.post if op in _BINARY)

    def fusium(self, inputs: Inputs) -> Call:
        operands = iter(inputs[self.count :])
        post = [(op, next(operands)) if op in _BINARY else op for op in self.post]
        arguments = inputs[0], fusium.constant(inputs[1]), *inputs[2 : self.count]
        if not self.spatial:
            return functools.partial(fusium.linear, *arguments, post=post)
        return functools.partial(fusium.conv, *arguments, **self.options, transposed=self.transposed, post=post)

    def peers(self) -> dict[str, Contender]:
        peers: dict[str, Contender] = {"pytorch": self.stock}
        if self.device.type == "cpu":
            return peers | {"onednn": self._onednn, "onnxruntime": self._onnxruntime, "openvino": self._openvino}
        return peers | {"cudnn": self._cudnn, "inductor": lambda inputs: functools.partial(self._compiled, *inputs)}

    def stock(self, inputs: Inputs) -> Call:
        return functools.partial(self._formula, *inputs)

    def checker(self, inputs: Inputs) -> Check:
        rows = slice(-1 if self.spatial else -_SAMPLED_ROWS, None)
        sample = [t if 0 < i < self.count else t[rows] for i, t in enumerate(inputs)]

        # The product is exact here and rounded once, which is quicker than tuning PyTorch for yet another shape.
        def formula(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
            with torch.backends.cudnn.flags(enabled=False):
                product = self._product(*(t.double() for t in tensors[: self.count]))
            return self._apply_post(product.to(dtype), [t.to(dtype) for t in tensors[self.count :]])

        rounded = [*map(to_tf32, sample[:2]), *sample[2:]] if self.tf32 else sample
        plain, exact = formula(rounded, self.dtype), formula(sample, torch.float64)
        return lambda output: error_and_limit(output[rows], plain, exact)

    def _product(self, *tensors: Tensor) -> Tensor:
        name = f"conv{'_transpose' if self.transposed else ''}{self.spatial}d" if self.spatial else "linear"
        product: Tensor = getattr(functional, name)(*tensors, **self.options)
        return product

    def _apply_post(self, y: Tensor, operands: Sequence[Tensor], post: Sequence[str] | None = None) -> Tensor:
        rest = iter(operands)
        for op in self.post if post is None else post:
            y = getattr(torch, op)(y, next(rest)) if op in _BINARY else getattr(functional, op)(y)
        return y

    def _formula(self, *inputs: Tensor) -> Tensor:
        return self._apply_post(self._product(*inputs[: self.count]), inputs[self.count :])

    @functools.cached_property
    def _compiled(self) -> Callable[..., Tensor]:
        return _turns.compiled(self._formula, "default" if self.spatial else "max-autotune-no-cudagraphs")

    def _per_axis(self, *keys: str) -> list[list[int]]:
        return [[self.options[key]] * self.spatial for key in keys]

    def _cudnn(self, inputs: Inputs) -> Call:
        """cuDNN's fused calls."""
        if self.spatial < 2 or self.transposed or self.count == 2 or self.post not in (["relu"], ["add", "relu"]):
            raise NotImplementedError("it fuses only a convolution with a bias, an add and relu")
        geometry: tuple[Any, ...] = *self._per_axis("stride", "padding", "dilation"), self.options["groups"]
        if self.post == ["relu"]:
            return lambda: torch.cudnn_convolution_relu(inputs[0], inputs[1], inputs[2], *geometry)
        return lambda: torch.cudnn_convolution_add_relu(inputs[0], inputs[1], inputs[3], 1, inputs[2], *geometry)

    def _onednn(self, inputs: Inputs) -> Call:
        """PyTorch's own oneDNN, with a packed weight and with the first activation fused."""
        ops, x, weight = torch.ops.mkldnn, inputs[0], inputs[1]
        bias = inputs[2] if self.count == 3 else None
        fusable: dict[str, tuple[str, list[float], str]] = {"relu": ("relu", [], "")}
        fusable |= {"gelu": ("gelu", [], "none"), "silu": ("swish", [], "")}
        fusable |= {"hardswish": ("hardswish", [], ""), "leaky_relu": ("leaky_relu", [0.01], "")}
        fused = bool(self.post) and self.post[0] in fusable
        activation = fusable[self.post[0]] if fused else ("none", [], "")
        if not self.spatial:
            packed = ops._reorder_linear_weight(weight, len(x))
            call = functools.partial(ops._linear_pointwise, x, packed, bias, *activation)
        elif self.transposed or self.spatial == 1:
            raise NotImplementedError("PyTorch packs weights only for plain convolutions in 2D and 3D")
        else:
            geometry = *self._per_axis("padding", "stride", "dilation"), self.options["groups"]
            packed = ops._reorder_convolution_weight(weight, *geometry, x.shape)
            call = functools.partial(ops._convolution_pointwise, x, packed, bias, *geometry, *activation)
        return lambda: self._apply_post(call(), inputs[self.count :], self.post[fused:])

    def _onnx_nodes(self) -> list[_outside.OnnxNode]:
        attributes: dict[str, Any] = {"transB": 1}
        if self.spatial:
            stride, padding, dilation = self._per_axis("stride", "padding", "dilation")
            attributes = {
                "strides": stride,
                "pads": padding * 2,
                "dilations": dilation,
                "group": self.options["groups"],
            }
        operator = "ConvTranspose" if self.transposed else "Conv" if self.spatial else "Gemm"
        nodes: list[_outside.OnnxNode] = [(operator, list(range(self.count)), attributes)]
        operands = iter(range(self.count, self.count + len(self.post)))
        for op in self.post:
            if op == "silu":
                nodes += [("Sigmoid", [-1], {}), ("Mul", [-2, -1], {})]
            else:
                nodes.append(
                    (
                        op.title().replace("_", "").replace("swish", "Swish"),
                        [-1, next(operands)] if op in _BINARY else [-1],
                        {},
                    )
                )
        return nodes

    def _onnxruntime(self, inputs: Inputs) -> Call:
        return _outside.onnxruntime(self._onnx_nodes(), inputs, constants=range(1, self.count))

    def _openvino(self, inputs: Inputs) -> Call:
        return _outside.openvino_from_onnx(self._onnx_nodes(), inputs, constants=range(1, self.count))
