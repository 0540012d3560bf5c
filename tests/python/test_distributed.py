"""Two processes on this machine, which talk over the loopback interface."""

import datetime
import os
import runpy
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import fusium.torch

RANKS, STEPS, BLOCKS, WIDTH = 2, 3, 2, 32


class Block(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.checkpointed = checkpointed
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)

    def body(self, x):
        q, k, v = self.qkv(self.conv(x.mT).mT.contiguous()).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        o = nn.functional.scaled_dot_product_attention(4 * q, 4 * k, v, is_causal=True)
        return x + self.out(o.transpose(1, 2).flatten(2))


def network(device, checkpointed=False):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(checkpointed) for _ in range(BLOCKS))).to(device)


def train(model, device, share):
    """Takes `share` of each batch, and returns how far each parameter moves."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x, target in torch.randn(STEPS, 2, 2 * RANKS, 24, WIDTH, generator=torch.Generator().manual_seed(1)).to(device):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[share]), target[share]).backward()
        optimizer.step()
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return [(after - before).detach() for after, before in zip(whole, network(device).parameters(), strict=True)]


def assert_trains_as_one_stock_process(wrap, device, forward_passes):
    expected = train(network(device), device, slice(None))
    fusium.torch.reset_stats()
    with fusium.torch.enabled(strict=True):
        actual = train(wrap(), device, slice(dist.get_rank(), None, RANKS))
    for ours, stock in zip(actual, expected, strict=True):
        assert (ours - stock).norm() <= 1e-4 * stock.norm()
    served = fusium.torch.stats().served
    for operation in ("sdpa", "linear", "conv"):
        assert sum(n for (name, _), n in served.items() if name == operation) >= STEPS * BLOCKS * forward_passes, served


def ddp(device):
    assert_trains_as_one_stock_process(lambda: nn.parallel.DistributedDataParallel(network(device)), device, 1)


def fsdp(backend):
    def sharded():
        model, mesh = network("cpu", checkpointed=True), init_device_mesh("cpu", (RANKS,))
        for block in model:
            block.compile(backend=backend)
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    torch._dynamo.utils.counters.clear()
    assert_trains_as_one_stock_process(sharded, "cpu", 2)
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > 0


def split_keys(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "split_keys.py"))
    for tokens in (1, 301):  # With one, a rank has no keys.
        assert example["compare"](tokens, device) <= example["TOLERANCE"]


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=RANKS, rank=rank)


def failure_of(function, argument):
    try:
        function(argument)
    except Exception:  # Not all of PyTorch's can be pickled.
        return traceback.format_exc()
    return None


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Calls a function on both ranks. They are started once, since importing PyTorch takes seconds."""
    store = tmp_path_factory.mktemp("ranks") / "store"
    pools = [torch.multiprocessing.get_context("spawn").Pool(1, join, (rank, store)) for rank in range(RANKS)]

    def call(function, argument):
        for result in [pool.apply_async(failure_of, (function, argument)) for pool in pools]:
            if failure := result.get(timeout=600):
                pytest.fail(failure)

    yield call
    for pool in pools:
        pool.terminate()


def test_ddp(on_ranks, device):
    on_ranks(ddp, device)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fsdp_with_compilation_and_checkpointing(on_ranks, backend):
    on_ranks(fsdp, backend)


def test_keys_split_across_ranks_merge_into_the_whole(on_ranks, device):
    on_ranks(split_keys, device)
