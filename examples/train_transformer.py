"""Trains a small transformer twice, on Fusium's attention and on stock PyTorch's, and compares the loss curves."""

import argparse
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import fusium.torch

WORDS, WIDTH, HEADS, LENGTH, BATCH = 16, 64, 2, 32, 16
TOLERANCE = 1e-3
"""How far apart the losses may be. Rounding errors grow as training goes on."""


class Block(nn.Module):
    """Causal attention and an MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns (batch, length, width)."""
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


def train(steps: int, device: str) -> list[float]:
    """Returns each step's loss. The task is to name the word three places back, which only attention can do."""
    torch.manual_seed(0)
    words, places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
    body = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))
    optimizer = torch.optim.Adam(nn.ModuleList([words, places, body]).to(device).parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        text = torch.randint(WORDS, (BATCH, LENGTH)).to(device)
        logits = body(words(text) + places.weight)
        loss = nn.functional.cross_entropy(logits[:, 3:].mT, text[:, :-3])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(words: Sequence[str] | None = None) -> int:
    """Returns 1 if the curves part."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(words)
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; expected at least 1")

    stock = train(arguments.steps, arguments.device)
    with fusium.torch.enabled(["sdpa"], strict=True):  # Strict: a call that Fusium did not serve would raise.
        losses = train(arguments.steps, arguments.device)

    print("step   Fusium  PyTorch")
    for step in sorted({*range(0, arguments.steps, 10), arguments.steps - 1}):
        print(f"{step:4} {losses[step]:8.4f} {stock[step]:8.4f}")
    gap = float((torch.tensor(losses) - torch.tensor(stock)).abs().max())
    print(f"The losses differ by at most {gap:.1e}.")
    return int(not gap <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
