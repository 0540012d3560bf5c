"""Fused attention for CPUs and NVIDIA GPUs, on NumPy, PyTorch and other DLPack arrays."""

from fusium._errors import Error
from fusium._functions import sdpa
from fusium._runtime import devices, engines

__all__ = ["Error", "devices", "engines", "sdpa"]
