"""Attention's cases."""

import functools
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusium
from fusium._errors import Error
from fusium.bench import _outside
from fusium.bench._workloads import DTYPES, Call, Case, Contender, Inputs, error_and_limit

_SAMPLED_ROWS = 1024


class Attention:
    """A Benchmark."""

    def __init__(self, case: Case, device: torch.device) -> None:
        if case["backward"] or "kv_dtype" in case.fields:
            raise Error("Fusium has neither attention's backward pass nor quantized keys", "unsupported")
        self.case, self.device = case, device
        self.dtype = case.choice("dtype", DTYPES)
        self.bshd = case.choice("layout", {"bhsd": False, "bshd": True})
        self.causal = case.choice("mask", {"none": False, "causal": "top_left", "causal_bottom_right": "bottom_right"})
        self.group = case["heads"] // case["kv_heads"]
        self.diagonal = {False: case["kv_len"], "top_left": 0}.get(self.causal, case["kv_len"] - case["q_len"])

    def make_inputs(self) -> Inputs:
        def tensor(heads: str, length: str, size: str) -> torch.Tensor:
            middle = (length, heads) if self.bshd else (heads, length)
            shape = [self.case[field] for field in ("batch", *middle, size)]
            values = torch.randn(shape, dtype=self.dtype, device=self.device)
            return values.transpose(1, 2) if self.bshd else values

        q = tensor("heads", "q_len", "head_dim")
        return q, tensor("kv_heads", "kv_len", "head_dim"), tensor("kv_heads", "kv_len", "v_dim")

    def fusium(self, inputs: Inputs) -> Call:
        return functools.partial(fusium.sdpa, *inputs, causal=self.causal)

    def peers(self) -> dict[str, Contender]:
        if self.device.type == "cpu":
            return {"pytorch": self._pytorch, "onnxruntime": self._onnxruntime, "openvino": self._openvino}
        return {
            "pytorch": self._pytorch,
            "cudnn": functools.partial(self._backend, SDPBackend.CUDNN_ATTENTION),
            "flash": functools.partial(self._backend, SDPBackend.FLASH_ATTENTION),
            "efficient": lambda inputs: self._backend(SDPBackend.EFFICIENT_ATTENTION, self._repeated(inputs)),
            "flex": self._flex,
        }

    def error(self, inputs: Inputs, output: torch.Tensor) -> tuple[float, float]:
        q, k, v = (tensor[-1, -1] for tensor in inputs)
        rows = torch.arange(len(q), device=self.device)[:: -(-len(q) // _SAMPLED_ROWS)]
        hidden = torch.arange(len(k), device=self.device) > rows[:, None] + self.diagonal

        def formula(dtype: torch.dtype) -> torch.Tensor:
            scores = (q[rows].to(dtype) @ k.to(dtype).T * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf)
            result: torch.Tensor = scores.softmax(-1).nan_to_num() @ v.to(dtype)
            return result

        return error_and_limit(output[-1, -1, rows], formula(self.dtype), formula(torch.float64))

    def _repeated(self, inputs: Inputs) -> Inputs:
        """For peers that take no grouped heads. The copy is outside their time."""
        q, k, v = inputs
        return (
            inputs if self.group == 1 else (q, k.repeat_interleave(self.group, 1), v.repeat_interleave(self.group, 1))
        )

    def _pytorch(self, inputs: Inputs) -> Call:
        q, k, v = inputs
        options: dict[str, Any] = {"is_causal": self.causal == "top_left", "enable_gqa": q.shape[1] != k.shape[1]}
        if self.causal == "bottom_right":
            options["attn_mask"] = causal_lower_right(q.shape[2], k.shape[2])
        return functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, **options)

    def _backend(self, backend: SDPBackend, inputs: Inputs) -> Call:
        call = self._pytorch(inputs)

        def with_backend() -> Any:
            with sdpa_kernel(backend):
                return call()

        return with_backend

    @functools.cached_property
    def _compiled_flex(self) -> Any:
        torch.compiler.reset()
        diagonal, lengths = self.diagonal, (self.case["q_len"], self.case["kv_len"])
        mask = None
        if self.causal:
            mask = create_block_mask(lambda b, h, row, key: key <= row + diagonal, None, None, *lengths, self.device)
        return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, enable_gqa=True)

    def _flex(self, inputs: Inputs) -> Call:
        return functools.partial(self._compiled_flex, *inputs)

    def _require_no_bottom_right(self) -> None:
        if self.causal == "bottom_right":
            raise NotImplementedError("it has no bottom-right flag")

    def _onnxruntime(self, inputs: Inputs) -> Call:
        self._require_no_bottom_right()
        batch, heads, length, _ = inputs[0].shape
        tokens = [tensor.transpose(1, 2).flatten(2) for tensor in self._repeated(inputs)]
        attributes = {"num_heads": heads, "unidirectional": int(bool(self.causal))}
        call = _outside.onnxruntime([("com.microsoft.MultiHeadAttention", [0, 1, 2], attributes)], tokens)
        return lambda: call().view(batch, length, heads, -1).transpose(1, 2)

    def _openvino(self, inputs: Inputs) -> Call:
        self._require_no_bottom_right()
        return _outside.openvino(
            lambda ops, q, k, v: ops.scaled_dot_product_attention(q, k, v, causal=bool(self.causal)),
            self._repeated(inputs),
        )
