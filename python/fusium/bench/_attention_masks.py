"""Which keys the queries of an attention case see, in each form that a contender wants."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusium._cases import Case
from fusium._errors import Error

_FLAGS = {"none": False, "causal": "top_left", "causal_bottom_right": "bottom_right"}
_DENSE = ("padding", "documents", "window", "bias")


class Masking:
    """The fields `mask`, `lengths` and `sliding`."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device) -> None:
        self.case, self.dtype, self.device = case, dtype, device
        self.causal = case.choice("mask", _FLAGS | dict.fromkeys(_DENSE, False))
        self.kind: str = case["mask"]
        self.sliding: int | None = case.get("sliding")
        if self.sliding and not self.causal:
            raise Error(f"case {case.name!r} has `sliding` with mask {self.kind!r}; expected a causal one")

        batch, q_len, kv_len = case["batch"], case["q_len"], case["kv_len"]
        spread = case.choice("lengths", {"full": False, "spread": True}) if case.get("lengths") else False
        shortest = max(kv_len // 8, 1) if spread or self.kind == "padding" else kv_len
        self.kv_lengths = torch.linspace(shortest, kv_len, batch, device=device).round().int()
        self.q_lengths = self.kv_lengths if spread and q_len == kv_len else torch.full_like(self.kv_lengths, q_len)
        self._ragged = shortest < kv_len
        if self.kind == "documents":
            ends = torch.arange(1, case["documents"] + 1, device=device).cumsum(0)
            self._document = torch.bucketize(torch.arange(kv_len, device=device), ends * kv_len // ends[-1], right=True)
        self.bias = None
        if self.kind == "bias":
            self.bias = torch.randn(1, case["heads"], q_len, kv_len, dtype=dtype, device=device)

    def rule(self) -> Any:
        """Returns visible(batch, head, row, key) on tensors of indices, or None if every key is."""
        if self.kind in ("none", "bias") and not self._ragged:
            return None
        kv_lengths, ragged = self.kv_lengths, self._ragged
        reach = self.case["window"] if self.kind == "window" else self.sliding
        banded = self.causal or self.kind in ("documents", "window")
        document = self._document if self.kind == "documents" else None
        offset = self.case["kv_len"] - self.case["q_len"] if self.causal == "bottom_right" else 0
        offsets = kv_lengths - self.q_lengths if self.causal == "bottom_right" and ragged else None

        def visible(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            if not banded:
                return key < kv_lengths[batch]
            diagonal = row + (offset if offsets is None else offsets[batch])
            seen = key <= diagonal
            if reach:
                seen = seen & (key > diagonal - reach)
            if document is not None:
                seen = seen & (document[row] == document[key])
            return seen & (key < kv_lengths[batch]) if ragged else seen

        return visible

    @functools.cached_property
    def dense(self) -> Tensor | None:
        """The mask as a model passes it, unless it is a flag."""
        return self.bias if self.kind == "bias" else self.boolean if self.kind in _DENSE else None

    @functools.cached_property
    def additive(self) -> Tensor | None:
        """The mask, flag or not, as numbers to add to the scores."""
        if self.rule() is None:
            return self.bias
        visible = self.boolean
        return torch.zeros_like(visible, dtype=self.dtype).masked_fill(~visible, -torch.inf)

    @functools.cached_property
    def boolean(self) -> Tensor:
        """The rule, as a tensor."""
        batches, rows, keys = (torch.arange(self.case[n], device=self.device) for n in ("batch", "q_len", "kv_len"))
        visible: Tensor = self.rule()(batches.view(-1, 1, 1, 1), None, rows.view(1, 1, -1, 1), keys)
        return visible
