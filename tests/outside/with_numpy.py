"""A user's program: all three operations, checked against NumPy. Prints the devices and the loaded libraries."""

import importlib.util
import json
from pathlib import Path

import numpy as np

import fusium

q, k, v = 2 * np.random.default_rng(0).normal(size=(3, 2, 70, 32)).astype(np.float32)
weights = np.exp((q @ k.mT).astype(np.float64) / 32**0.5) * np.tri(70)
np.testing.assert_allclose(fusium.sdpa(q, k, v, causal=True), weights / weights.sum(-1)[..., None] @ v, atol=1e-4)
np.testing.assert_allclose(fusium.linear(q, k[0], post=["relu"]), np.maximum(q @ k[0].T, 0), atol=1e-4)
np.testing.assert_allclose(fusium.conv(q, k)[..., 0], np.einsum("bcx,ocx->bo", q, k), atol=1e-3)

libraries = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}
has_torch = importlib.util.find_spec("torch") is not None
print(json.dumps({"devices": fusium.devices(), "libraries": sorted(libraries), "has_torch": has_torch}))
