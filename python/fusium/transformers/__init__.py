"""Importing this lets models of transformers take `attn_implementation="fusium"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from fusium.transformers._attention import attend
from fusium.transformers._cache import QuantizedCache
from fusium.transformers._patterns import make_pattern

AttentionInterface.register("fusium", attend)
AttentionMaskInterface.register("fusium", make_pattern)

__all__ = ["QuantizedCache"]
