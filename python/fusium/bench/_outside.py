"""The CPU peers outside PyTorch. Making their operands contiguous f32 is outside their time, which favours them."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusium.bench._workloads import Call

OnnxNode = tuple[str, list[int], dict[str, Any]]
"""An operator, which may have a domain before a dot; its inputs, where -1 is the last node's result; its attributes."""


def _arrays(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [tensor.float().contiguous().numpy() for tensor in tensors]


def onnxruntime(nodes: Sequence[OnnxNode], inputs: Sequence[torch.Tensor]) -> Call:
    """Returns a call that runs a chain of nodes."""
    onnx, runtime = importlib.import_module("onnx"), importlib.import_module("onnxruntime")
    helper = onnx.helper
    feed = {f"input{i}": array for i, array in enumerate(_arrays(inputs))}
    graph = helper.make_graph(
        [
            helper.make_node(
                operator.rpartition(".")[2],
                [f"input{j}" if j >= 0 else f"result{i - 1}" for j in operands],
                [f"result{i}"],
                domain=operator.rpartition(".")[0],
                **attributes,
            )
            for i, (operator, operands, attributes) in enumerate(nodes)
        ],
        "case",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape) for name, array in feed.items()],
        [helper.make_tensor_value_info(f"result{len(nodes) - 1}", onnx.TensorProto.FLOAT, None)],
    )
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    model = helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def openvino(build: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Call:
    """Returns a call that runs build(opset, *parameters). bf16 is computed as such where the processor can."""
    library, ops = importlib.import_module("openvino"), importlib.import_module("openvino.opset13")
    arrays = _arrays(inputs)
    parameters = [ops.parameter(array.shape, library.Type.f32) for array in arrays]
    core = library.Core()
    bf16 = inputs[0].dtype == torch.bfloat16 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {"INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = core.compile_model(library.Model([build(ops, *parameters)], parameters), "CPU", settings)
    request = model.create_infer_request()
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])
