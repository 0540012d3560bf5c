"""Attention's cases with `backward`: both passes, through PyTorch's autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusium._cases import Case
from fusium._errors import Error
from fusium.bench._attention import Attention
from fusium.bench._workloads import Call, Check, Contender, Inputs, check_gradients

_FORWARD_ONLY = ("kv_dtype", "page_size", "packed", "v_in_k", "onnxruntime", "openvino")
"""Fields and peers."""


class AttentionTraining(Attention):
    """A Benchmark. Its inputs are q, k, v and dO; its output is the gradients of the first three, and of any bias."""

    def __init__(self, case: Case, device: torch.device) -> None:
        for field in filter(case.get, _FORWARD_ONLY):
            raise Error(f"case {case.name!r} has {field}, which is not timed with a backward pass", "unsupported")
        super().__init__(case, device)
        self._bias = [] if self.masking.bias is None else [self.masking.bias.requires_grad_()]

    def make_inputs(self) -> Inputs:
        q, k, v = (tensor.requires_grad_() for tensor in super().make_inputs())
        return q, k, v, self._random("heads", "q_len", "v_dim")

    def fusium(self, inputs: Inputs) -> Call:
        return self._both_passes(super().fusium, inputs)

    def peers(self) -> dict[str, Contender]:
        forward = super().peers().items()
        return {name: functools.partial(self._both_passes, peer) for name, peer in forward if name not in _FORWARD_ONLY}

    def stock(self, inputs: Inputs) -> Call:
        return self._both_passes(super().stock, inputs)

    def checker(self, inputs: Inputs) -> Check:
        """Samples all that belongs to the last KV head of the last batch entry."""
        dtypes = self.dtype, torch.float64
        check = check_gradients(*(self._sample(self._formula_gradients(inputs, dtype)) for dtype in dtypes))
        return lambda gradients: check(self._sample(gradients))

    def _both_passes(self, forward: Contender, inputs: Inputs) -> Call:
        """All of the forward pass is inside the time, since autograd has to follow it."""

        def call() -> tuple[Tensor, ...]:
            with torch.enable_grad():
                return torch.autograd.grad(forward(inputs[:3])(), [*inputs[:3], *self._bias], inputs[3])

        return call

    def _group(self) -> range:
        return range(self.case["heads"] - self.case["heads"] // self.case["kv_heads"], self.case["heads"])

    def _sample(self, gradients: Any) -> list[Tensor]:
        dq, dk, dv, *d_bias = gradients
        return [dk[-1, -1].clone(), dv[-1, -1].clone(), *(x[-1, self._group().start :].clone() for x in (dq, *d_bias))]

    def _formula_gradients(self, inputs: Inputs, dtype: torch.dtype) -> list[Any]:
        """They are complete only in the sample. One head at a time keeps the scores small."""
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (*inputs[:3], *self._bias)]
        bias = leaves[3] if self._bias else None
        for batch in range(self.case["batch"])[0 if self._bias else -1 :]:
            rows = torch.arange(int(self.masking.q_lengths[batch]), device=self.device)
            for head in self._group():
                with torch.enable_grad():
                    o = self._formula(tuple(leaves[:3]), bias, (batch, slice(head, head + 1), rows), dtype)
                torch.autograd.backward(o, inputs[3][batch, head : head + 1, rows].to(dtype))
        return [leaf.grad for leaf in leaves]
