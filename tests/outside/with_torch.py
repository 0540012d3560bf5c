"""A user's program: a training step under the drop-in, checked against stock PyTorch. Prints what served it."""

import json
from pathlib import Path

import torch

import fusium.torch

torch.manual_seed(0)
conv, linear, x = torch.nn.Conv1d(8, 8, 3), torch.nn.Linear(16, 16), torch.randn(2, 8, 18)


def step():
    q = linear(conv(x))[None]
    o = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    return o, torch.autograd.grad(o.square().sum(), [*conv.parameters(), *linear.parameters()])


expected = step()
fusium.torch.enable(strict=True)
torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4)

openmp = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libgomp" in line}
served = [operation for operation, _ in fusium.torch.stats().served]
print(json.dumps({"torch": torch.__version__, "served": served, "openmp": sorted(openmp)}))
