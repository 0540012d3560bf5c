"""Fused attention, linear layers and convolution for CPUs and NVIDIA GPUs, on NumPy, PyTorch and DLPack arrays."""

from fusium._attention import merge, sdpa
from fusium._cache import quantize, store
from fusium._constant import Constant, constant
from fusium._errors import Error
from fusium._functions import conv, linear
from fusium._graph import Graph, Plan
from fusium._native import VERSION, Tensor
from fusium._quantized import Quantized
from fusium._runtime import devices, engines

__version__ = VERSION
__all__ = [
    "Constant",
    "Error",
    "Graph",
    "Plan",
    "Quantized",
    "Tensor",
    "constant",
    "conv",
    "devices",
    "engines",
    "linear",
    "merge",
    "quantize",
    "sdpa",
    "store",
]
