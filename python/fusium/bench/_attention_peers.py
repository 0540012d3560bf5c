"""Attention's peers. Each gets q, k and v as plain tensors. Repeating heads and making masks are outside their time."""

import functools
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fusium.bench import _outside, _turns
from fusium.bench._attention_masks import Masking
from fusium.bench._workloads import Call, Contender, Inputs

_WIDEST_FLEX_HEAD = 256
_MOST_BYTES = 5 << 30
"""A peer that needs a tensor larger than this is left out, so that the others still fit in memory."""


def _require_room(what: str, size: int) -> None:
    if size > _MOST_BYTES:
        raise MemoryError(f"its {what} would take {size >> 30} GiB")


def _repeated(inputs: Inputs) -> Inputs:
    """For peers that take no grouped heads."""
    q, k, v = inputs[:3]
    group = q.shape[1] // k.shape[1]
    if group == 1:
        return q, k, v
    _require_room("repeated heads", group * (k.nbytes + v.nbytes))
    return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)


class AttentionPeers:
    """Those of one case."""

    def __init__(self, masking: Masking) -> None:
        self.masking, self.case = masking, masking.case

    def contenders(self) -> dict[str, Contender]:
        """Returns them by name, the likely winners first."""
        peers: dict[str, Contender] = {
            "cudnn": functools.partial(self._backend, SDPBackend.CUDNN_ATTENTION),
            "flash": functools.partial(self._backend, SDPBackend.FLASH_ATTENTION),
            "efficient": lambda inputs: self._backend(SDPBackend.EFFICIENT_ATTENTION, _repeated(inputs)),
            "flex": lambda inputs: functools.partial(self._compiled_flex, *inputs[:3]),
        }
        if self.masking.device.type == "cpu":
            peers = {"onnxruntime": self._onnxruntime, "openvino": self._openvino}
        peers |= {"pytorch": self._pytorch, "bmm": lambda inputs: self._bmm(_repeated(inputs))}
        return peers | ({"bmm-folded": self._bmm} if self.case["heads"] > self.case["kv_heads"] else {})

    def as_models_call(self, inputs: Inputs) -> Call:
        """Models pass a bottom-right causal mask as a dense one."""
        return self._sdpa(inputs, self.masking.boolean if self.masking.causal == "bottom_right" else self.masking.dense)

    def _pytorch(self, inputs: Inputs) -> Call:
        if self.masking.causal == "bottom_right":
            return self._sdpa(inputs, causal_lower_right(self.case["q_len"], self.case["kv_len"]))
        return self._sdpa(inputs, self.masking.dense)

    def _sdpa(self, inputs: Inputs, mask: torch.Tensor | None) -> Call:
        q, k, v = inputs[:3]
        return functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            q,
            k,
            v,
            mask,
            is_causal=self.masking.causal == "top_left",
            enable_gqa=q.shape[1] != k.shape[1],
        )

    def _backend(self, backend: SDPBackend, inputs: Inputs) -> Call:
        call = self._pytorch(inputs)

        def with_backend() -> Any:
            with sdpa_kernel(backend):
                return call()

        return with_backend

    def _bmm(self, inputs: Inputs) -> Call:
        """Two matrix products and a softmax. The query heads of a KV head are folded into the rows."""
        q, k, v = inputs[:3]
        rows, folded = q.shape[:3], (*k.shape[:2], -1)
        _require_room("scores", rows.numel() * k.shape[2] * q.element_size())
        mask = self.masking.additive

        def call() -> torch.Tensor:
            scores = (q * q.shape[3] ** -0.5).reshape(*folded, q.shape[3]) @ k.mT
            if mask is not None:
                scores.view(*rows, -1).add_(mask)
            result: torch.Tensor = (scores.softmax(-1) @ v).view(*rows, -1)
            return result

        return call

    @functools.cached_property
    def _compiled_flex(self) -> Any:
        if max(self.case["head_dim"], self.case["v_dim"]) > _WIDEST_FLEX_HEAD:
            raise NotImplementedError(
                f"it is not tried on heads above {_WIDEST_FLEX_HEAD}, which it is slow to compile"
            )
        options: dict[str, Any] = {"enable_gqa": True}
        if (rule := self.masking.rule()) is not None:
            batch = self.case["batch"] if self.masking.kind == "padding" else None
            sizes = self.case["q_len"], self.case["kv_len"]
            options["block_mask"] = create_block_mask(rule, batch, None, *sizes, self.masking.device)
        if self.masking.bias is not None:
            bias = self.masking.bias
            options["score_mod"] = lambda score, batch, head, row, key: score + bias[0, head, row, key]
        return functools.partial(_turns.compiled(flex_attention), **options)

    def _outside_masks(self) -> list[torch.Tensor]:
        """The additive mask with all its rows, unless there is none or a flag can say the same."""
        mask = None if self.masking.causal == "top_left" else self.masking.additive
        return [] if mask is None else [mask.expand(-1, -1, self.case["q_len"], -1)]

    def _onnxruntime(self, inputs: Inputs) -> Call:
        batch, heads, length, _ = inputs[0].shape
        tokens = [tensor.transpose(1, 2).flatten(2) for tensor in _repeated(inputs)]
        masks = self._outside_masks()
        operands = [0, 1, 2, None, None, 3] if masks else [0, 1, 2]
        attributes = {"num_heads": heads, "unidirectional": int(self.masking.causal == "top_left")}
        call = _outside.onnxruntime([("com.microsoft.MultiHeadAttention", operands, attributes)], tokens + masks)
        return lambda: call().view(batch, length, heads, -1).transpose(1, 2)

    def _openvino(self, inputs: Inputs) -> Call:
        return _outside.openvino(
            lambda ops, *tensors: ops.scaled_dot_product_attention(*tensors, causal=self.masking.causal == "top_left"),
            [*_repeated(inputs), *self._outside_masks()],
        )
