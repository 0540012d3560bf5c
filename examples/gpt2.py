"""Runs GPT-2 with Fusium serving its attention and linear layers, and compares its greedy text with stock PyTorch's."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusium.torch


def main(words: Sequence[str] | None = None) -> int:
    """Returns 1 if the texts differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Alan Turing theorized that computers would one day become")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(words)

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="sdpa")
    model.to(arguments.device)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)

    def generate() -> str:
        ids = model.generate(
            **prompt, max_new_tokens=arguments.tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        return str(tokenizer.decode(ids[0]))

    stock = generate()
    with fusium.torch.enabled(strict=True):  # Strict: a call that Fusium did not serve would raise.
        text = generate()

    print(text, end="\n\n")
    for (operation, engine), calls in fusium.torch.stats().served.items():
        print(f"{engine} served {calls} calls of {operation}.")
    print("Stock PyTorch writes the same." if text == stock else f"Stock PyTorch differs:\n{stock}")
    return int(text != stock)


if __name__ == "__main__":
    sys.exit(main())
