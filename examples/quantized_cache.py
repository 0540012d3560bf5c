"""Measures the memory and the perplexity of a pretrained model with the plain cache and with quantized ones."""

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from fusium.transformers import QuantizedCache

FORMS: list[tuple[str, str, Any]] = [("u8", "u8", "token"), ("u8", "u4", 32), ("u4", "u4", 16), ("u4", "u4", 32)]
"""The keys' type, the values', and the group."""


@torch.no_grad()
def measure(model: Any, pieces: torch.Tensor, form: tuple[str, str, Any] | None) -> tuple[int, float]:
    """Returns the bytes of one piece's cache, and the perplexity."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    losses = []
    for piece in pieces[:, None]:
        cache = DynamicCache(config=model.config) if form is None else QuantizedCache(model.config, *form)
        model(piece[:, :1], **{keyword: cache})  # A prompt sees itself unquantized, so it is only one token.
        logits = model(piece[:, 1:], **{keyword: cache}).logits
        losses.append(torch.nn.functional.cross_entropy(logits[0, :-1].float(), piece[0, 2:]))
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) if form is None else cache.nbytes
    return size, float(torch.stack(losses).mean().exp())


def main(words: Sequence[str] | None = None) -> None:
    """Prints a line for each cache."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file (default: the language reference that comes with Python)")
    parser.add_argument("--pieces", type=int, default=4, help="how many pieces of the text to read, evenly spread")
    parser.add_argument("--tokens", type=int, default=1024, help="the length of each")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(words)

    text = arguments.text.read_text() if arguments.text else " ".join(" ".join(topics.values()).split())
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(arguments.device)
    if not 2 < arguments.tokens <= len(ids) // max(arguments.pieces, 1) or arguments.pieces < 1:
        parser.error(f"the text has {len(ids)} tokens; expected room for at least one piece of three or more")
    pieces = ids.unfold(0, arguments.tokens, len(ids) // arguments.pieces)[: arguments.pieces]
    model: Any = AutoModelForCausalLM.from_pretrained(
        arguments.model, attn_implementation="fusium", dtype=arguments.dtype
    )
    model.to(arguments.device)

    print(f"{'cache':32}{'MB':>8}{'perplexity':>12}")
    for form in (None, *FORMS):
        size, perplexity = measure(model, pieces, form)
        name = "plain" if form is None else "keys {}, values {}, group {}".format(*form)
        print(f"{name:32}{size / 1e6:8.1f}{perplexity:12.2f}", flush=True)


if __name__ == "__main__":
    main()
