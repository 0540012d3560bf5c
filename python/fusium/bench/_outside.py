"""The CPU peers outside PyTorch. Making their operands contiguous f32 is outside their time."""

import importlib
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from fusium.bench._workloads import Call

OnnxNode = tuple[str, Sequence[int | None], dict[str, Any]]
"""An operator, which may have a domain before a dot; its inputs, where -1 is the last node's result and None
leaves one out; its attributes."""


def _arrays(tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    return {f"input{i}": tensor.float().contiguous().numpy() for i, tensor in enumerate(tensors)}


def _onnx_model(
    nodes: Sequence[OnnxNode], inputs: Sequence[torch.Tensor], constants: Container[int]
) -> tuple[bytes, dict[str, Any]]:
    """Returns a chain of nodes as a model, and the inputs that are not part of it."""
    onnx = importlib.import_module("onnx")
    helper = onnx.helper
    arrays = _arrays(inputs)
    feed = {name: array for i, (name, array) in enumerate(arrays.items()) if i not in constants}
    graph = helper.make_graph(
        [
            helper.make_node(
                operator.rpartition(".")[2],
                ["" if j is None else f"input{j}" if j >= 0 else f"result{i + j}" for j in operands],
                [f"result{i}"],
                domain=operator.rpartition(".")[0],
                **attributes,
            )
            for i, (operator, operands, attributes) in enumerate(nodes)
        ],
        "case",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape) for name, array in feed.items()],
        [helper.make_tensor_value_info(f"result{len(nodes) - 1}", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feed],
    )
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString(), feed


def onnxruntime(nodes: Sequence[OnnxNode], inputs: Sequence[torch.Tensor], constants: Container[int] = ()) -> Call:
    """Returns a call that runs a chain of nodes."""
    runtime = importlib.import_module("onnxruntime")
    model, feed = _onnx_model(nodes, inputs, constants)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _openvino() -> Any:
    """Its import would report to Intel, unless the package for that seems to be missing."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


def _run_openvino(model: Any, feed: dict[str, Any], dtype: torch.dtype) -> Call:
    """bf16 is computed as such where the processor can."""
    core = _openvino().Core()
    bf16 = dtype == torch.bfloat16 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {"INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    arrays = list(feed.values())
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])


def openvino(build: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Call:
    """Returns a call that runs build(opset, *parameters)."""
    library, ops = _openvino(), importlib.import_module("openvino.opset13")
    feed = _arrays(inputs)
    parameters = [ops.parameter(array.shape, library.Type.f32) for array in feed.values()]
    return _run_openvino(library.Model([build(ops, *parameters)], parameters), feed, inputs[0].dtype)


def openvino_from_onnx(nodes: Sequence[OnnxNode], inputs: Sequence[torch.Tensor], constants: Container[int]) -> Call:
    """Returns a call that runs a chain of nodes."""
    model, feed = _onnx_model(nodes, inputs, constants)
    return _run_openvino(_openvino().Core().read_model(model), feed, inputs[0].dtype)
