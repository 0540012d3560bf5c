"""Attention's cases. bench/workloads/README.md describes their fields."""

import functools
from typing import Any

import torch
from torch import Tensor

import fusium
from fusium._cases import Case
from fusium._errors import Error
from fusium._quantized import Quantized, Request
from fusium.bench._attention_masks import Masking
from fusium.bench._attention_peers import AttentionPeers
from fusium.bench._workloads import DTYPES, Call, Check, Contender, Inputs, error_and_limit

_SAMPLED_ROWS = 1024
_OPTIONS = ("v_in_k", "page_size", "packed", "lengths", "sliding", "softcap", "sinks")
"""The fields that only Fusium is given."""


def _starts(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def _packed(tensor: Tensor, lengths: Tensor) -> Tensor:
    """Returns (B, H, L, D) as (H, tokens, D), with the heads of a token side by side."""
    used = torch.arange(tensor.shape[2], device=tensor.device) < lengths[:, None]
    return tensor.transpose(1, 2)[used].transpose(0, 1)


def _each_part(cache: Any, change: Any) -> Any:
    return cache.map(change) if isinstance(cache, Quantized) else change(cache)


class Attention:
    """A Benchmark. Its inputs are q, k and v, and then the parts of any quantized k and v, which those two equal."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.dtype = case.choice("dtype", DTYPES)
        self.bshd = case.choice("layout", {"bhsd": False, "bshd": True})
        self.masking = Masking(case, self.dtype, device)
        self.sinks = torch.randn(case["heads"], device=device) + 3 if case.get("sinks") else None
        if case.get("v_in_k") and (case.get("kv_dtype") or case["v_dim"] > case["head_dim"]):
            raise Error(f"case {case.name!r} has v_in_k; expected no kv_dtype, and a v_dim of at most head_dim")
        if case.get("page_size") and case["kv_len"] % case["page_size"] != 0:
            raise Error(f"case {case.name!r} has page_size {case['page_size']}; expected a divisor of kv_len")

    def make_inputs(self) -> Inputs:
        q, k = self._random("heads", "q_len", "head_dim"), self._random("kv_heads", "kv_len", "head_dim")
        v = k[..., : self.case["v_dim"]] if self.case.get("v_in_k") else self._random("kv_heads", "kv_len", "v_dim")
        parts: list[Tensor] = []
        for cache in (k, v) if self.case.get("kv_dtype") else ():
            quantized = fusium.quantize(cache, self.case["kv_dtype"], self.case["group"])
            cache.copy_(quantized.dequantize())
            parts += quantized.parts
        return q, k, v, *parts

    def fusium(self, inputs: Inputs) -> Call:
        case, masking = self.case, self.masking
        q, (k, v) = inputs[0], self._caches(inputs)
        options = {"mask": masking.dense, "causal": masking.causal, "softcap": case.get("softcap"), "sinks": self.sinks}
        if masking.sliding:
            options["window"] = (masking.sliding - 1, 0)
        if case.get("packed"):
            q = _packed(q, masking.q_lengths)
            k, v = (_each_part(cache, lambda part: _packed(part, masking.kv_lengths)) for cache in (k, v))
            options |= {"q_offsets": _starts(masking.q_lengths), "kv_offsets": _starts(masking.kv_lengths)}
        elif case.get("lengths"):
            options["kv_lengths"] = masking.kv_lengths
            options["q_lengths"] = masking.q_lengths if masking.q_lengths is masking.kv_lengths else None
        if case.get("page_size"):
            order = torch.randperm(case["batch"] * case["kv_len"] // case["page_size"], device=self.device)
            k, v = (_each_part(cache, lambda part: self._pool(part, order)) for cache in (k, v))
            options["page_table"] = order.argsort().view(case["batch"], -1).int()
        if case.get("v_in_k"):
            v = k[..., : case["v_dim"]]
        return functools.partial(fusium.sdpa, q, k, v, **options)

    def peers(self) -> dict[str, Contender]:
        alone = self.case.get("baseline") or any(self.case.get(option) for option in _OPTIONS)
        return {} if alone else AttentionPeers(self.masking).contenders()

    def stock(self, inputs: Inputs) -> Call:
        if any(self.case.get(field) for field in (*_OPTIONS, "kv_dtype")):
            raise Error("PyTorch's attention lacks its options, so the drop-in cannot serve it", "unsupported")
        return AttentionPeers(self.masking).as_models_call(inputs)

    def checker(self, inputs: Inputs) -> Check:
        """Samples the heads of the last KV head, in the first and the last batch entry."""
        group = self.case["heads"] // self.case["kv_heads"]
        heads = slice(-min(group, -(-_SAMPLED_ROWS // self.case["q_len"])), None)
        samples, starts = [], _starts(self.masking.q_lengths)
        for batch in {0, self.case["batch"] - 1}:
            length = int(self.masking.q_lengths[batch])
            samples.append((batch, heads, torch.arange(length, device=self.device)[:: -(-length // _SAMPLED_ROWS)]))
        plain, exact = (
            torch.cat([self._formula(inputs, self.masking.bias, sample, dtype) for sample in samples], 1)
            for dtype in (self.dtype, torch.float64)
        )
        if self.case.get("packed"):
            samples = [(heads, rows + starts[batch]) for batch, heads, rows in samples]  # type: ignore[misc]
        return lambda output: error_and_limit(torch.cat([output[sample] for sample in samples], 1), plain, exact)

    def _random(self, heads: str, length: str, size: str) -> Tensor:
        middle = (length, heads) if self.bshd else (heads, length)
        shape = [self.case[field] for field in ("batch", *middle, size)]
        values = torch.randn(shape, dtype=self.dtype, device=self.device)
        return values.transpose(1, 2) if self.bshd else values

    def _formula(
        self, inputs: Inputs, bias: Tensor | None, sample: tuple[int, slice, Tensor], dtype: torch.dtype
    ) -> Tensor:
        """The sample is a batch entry, some heads of the last KV head, and rows."""
        batch, heads, rows = sample

        def last_head(cache: Any) -> Tensor:
            own = _each_part(cache, lambda part: part[batch % len(part), -1])
            values: Tensor = own.dequantize() if isinstance(own, Quantized) else own
            return values.to(dtype)

        k, v = map(last_head, self._caches(inputs))
        scores = inputs[0][batch, heads, rows].to(dtype) @ k.T * k.shape[-1] ** -0.5
        if softcap := self.case.get("softcap"):
            scores = softcap * torch.tanh(scores / softcap)
        if bias is not None:
            scores += bias[0, heads, rows]
        if (visible := self.masking.rule()) is not None:
            scores.masked_fill_(
                ~visible(batch, None, rows[:, None], torch.arange(len(k), device=self.device)), -torch.inf
            )
        if self.sinks is not None:
            scores = torch.cat((scores, self.sinks[heads, None, None].to(dtype).expand(-1, len(rows), 1)), -1)
        result: Tensor = scores.softmax(-1)[..., : len(k)].nan_to_num() @ v
        return result

    def _caches(self, inputs: Inputs) -> tuple[Any, Any]:
        _, k, v, *parts = inputs
        if not parts:
            return k, v
        request = Request.of(k, self.case["kv_dtype"], self.case["group"], None, None)
        return request.result(parts[: len(parts) // 2]), request.result(parts[len(parts) // 2 :])

    def _pool(self, tensor: Tensor, order: Tensor) -> Tensor:
        """Cuts (B, H, L, D) into pages, and puts them in this order."""
        if tensor.shape[2] == 1:  # Scales that tokens share.
            return tensor
        pages = tensor.transpose(1, 2).reshape(len(order), -1, tensor.shape[1], tensor.shape[3])[order].transpose(1, 2)
        return pages if self.bshd else pages.contiguous()
