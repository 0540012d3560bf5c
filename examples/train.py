"""Trains a small model twice, on Fusium and on stock PyTorch, and compares the loss curves."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import fusium.torch

WORDS, WIDTH, HEADS, LENGTH, BATCH = 16, 64, 2, 32, 16
DIRECTIONS, SIDE = 4, 16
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


class Transformer(nn.Module):
    """Learns to name the word three places back, which only attention can do."""

    def __init__(self, on_fusium: bool) -> None:
        super().__init__()
        self.on_fusium = on_fusium
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.body = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))

    def forward(self, device: str) -> Tensor:
        """Returns the loss on a new batch."""
        text = torch.randint(WORDS, (BATCH, LENGTH)).to(device)
        # Strict: a call that Fusium did not serve would raise.
        with fusium.torch.enabled(["sdpa"], strict=True) if self.on_fusium else contextlib.nullcontext():
            logits = self.body(self.words(text) + self.places.weight)
        return nn.functional.cross_entropy(logits[:, 3:].mT, text[:, :-3])


class ConvNet(nn.Module):
    """Learns the direction of noisy stripes, with a strided, a depthwise and a residual pointwise convolution."""

    def __init__(self, on_fusium: bool) -> None:
        super().__init__()
        self.on_fusium = on_fusium
        self.stem = nn.Conv2d(3, WIDTH, 3, stride=2, padding=1)
        self.depthwise = nn.Conv2d(WIDTH, WIDTH, 5, padding=2, groups=WIDTH)
        self.pointwise = nn.Conv2d(WIDTH, WIDTH, 1)
        self.head = nn.Linear(WIDTH, DIRECTIONS)

    def forward(self, device: str) -> Tensor:
        """Returns the loss on a new batch."""
        directions = torch.randint(DIRECTIONS, (BATCH,))
        angles, places = directions.view(-1, 1, 1, 1) * torch.pi / DIRECTIONS, torch.arange(SIDE)
        stripes = torch.sin(angles.cos() * places + angles.sin() * places[:, None] + 7 * torch.rand_like(angles))
        images = (stripes + torch.randn(BATCH, 3, SIDE, SIDE) / 2).to(device)
        logits = self._fusium(images) if self.on_fusium else self._stock(images)
        return nn.functional.cross_entropy(logits, directions.to(device))

    def _fusium(self, images: Tensor) -> Tensor:
        x = fusium.conv(images, self.stem.weight, self.stem.bias, stride=2, padding=1, post=["gelu"])
        y = fusium.conv(x, self.depthwise.weight, self.depthwise.bias, padding=2, groups=WIDTH, post=["gelu"])
        x = fusium.conv(y, self.pointwise.weight, self.pointwise.bias, post=[("add", x), "silu"])
        logits: Tensor = fusium.linear(x.mean((2, 3)), self.head.weight, self.head.bias)
        return logits

    def _stock(self, images: Tensor) -> Tensor:
        x = nn.functional.gelu(self.stem(images))
        y = nn.functional.gelu(self.depthwise(x))
        x = nn.functional.silu(self.pointwise(y) + x)
        logits: Tensor = self.head(x.mean((2, 3)))
        return logits


MODELS: dict[str, Callable[[bool], nn.Module]] = {"transformer": Transformer, "convnet": ConvNet}


def train(name: str, steps: int, device: str, on_fusium: bool) -> list[float]:
    """Returns each step's loss."""
    torch.manual_seed(0)
    model = MODELS[name](on_fusium).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        loss = model(device)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(words: Sequence[str] | None = None) -> int:
    """Returns 1 if the curves part."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(words)
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; expected at least 1")

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32's errors would hide a real difference.
        stock, losses = (train(arguments.model, arguments.steps, arguments.device, own) for own in (False, True))

    print("step   Fusium  PyTorch")
    for step in sorted({*range(0, arguments.steps, 10), arguments.steps - 1}):
        print(f"{step:4} {losses[step]:8.4f} {stock[step]:8.4f}")
    gap = float((torch.tensor(losses) - torch.tensor(stock)).abs().max())
    print(f"The losses differ by at most {gap:.1e}.")
    return int(not gap <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
