"""Fused attention, linear layers and convolution for CPUs and NVIDIA GPUs, on NumPy, PyTorch and DLPack arrays."""

from fusium._constant import Constant, constant
from fusium._errors import Error
from fusium._functions import conv, linear, sdpa
from fusium._graph import Graph, Plan
from fusium._native import Tensor
from fusium._runtime import devices, engines

__all__ = ["Constant", "Error", "Graph", "Plan", "Tensor", "constant", "conv", "devices", "engines", "linear", "sdpa"]
