"""Causal attention over one long sequence whose keys and values are split across the ranks. Start it with torchrun."""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor

import fusium

HEADS, KV_HEADS, SIZE = 8, 2, 64
TOLERANCE = 1e-5


def attend(q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
    """Takes all the queries, and this rank's keys and values, which begin at token `start`. Returns all the outputs."""
    o, lse = fusium.sdpa(q[:, start:], k, v, causal=True, return_lse=True)
    # Earlier queries see none of these keys, which an LSE of -inf says.
    o = torch.nn.functional.pad(o, (0, 0, start, 0))
    lse = torch.nn.functional.pad(lse, (start, 0), value=-torch.inf)
    merged: Tensor = fusium.merge(_from_all_ranks(o), _from_all_ranks(lse))[0]
    return merged


def _from_all_ranks(part: Tensor) -> list[Tensor]:
    parts = [part.new_empty(part.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.contiguous())
    return parts


def compare(tokens: int, device: str) -> float:
    """Returns the relative difference from PyTorch's attention over all the keys at once."""
    torch.manual_seed(0)  # Every rank makes the whole sequence, but only in order to compare.
    q, k, v = (2 * torch.randn(heads, tokens, SIZE).to(device) for heads in (HEADS, KV_HEADS, KV_HEADS))
    start, end = (tokens * rank // dist.get_world_size() for rank in (dist.get_rank(), dist.get_rank() + 1))
    o = attend(q, k[:, start:end], v[:, start:end], start)
    whole = torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)
    return float((o - whole[0]).norm() / whole.norm())


def main() -> int:
    """Returns 1 if the result is not that of one process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes a GPU for each rank")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"it needs several processes: torchrun --nproc-per-node 2 {sys.argv[0]}")
    if arguments.tokens < 1:
        parser.error(f"--tokens is {arguments.tokens}; expected at least 1")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    difference = compare(arguments.tokens, arguments.device)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, {arguments.tokens} keys: {difference:.1e} from one process's result.")
    dist.destroy_process_group()
    return int(not difference <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
