"""The cases of a workload file as graphs, which need neither memory nor PyTorch."""

from collections.abc import Iterator, Sequence
from typing import Any

from fusium import _native
from fusium._cases import Case
from fusium._errors import Error
from fusium._graph import Graph, describe
from fusium._kernels import Gpu, Launch, outline
from fusium._native import Tensor
from fusium._options import BINARY
from fusium._quantized import Quantized

_CAUSAL = {"none": False, "causal": "top_left", "causal_bottom_right": "bottom_right"}
_DENSE_MASKS = dict.fromkeys(("padding", "documents", "window", "bias"), False)


def graphs_of(case: Case, constants: Sequence[bool] = (True, False)) -> dict[str, Graph]:
    """Returns a graph for each way to run the case, by a few words that tell them apart."""
    try:
        if case.choice("op", {"sdpa": True, "linear": False, "conv": False}):
            return {"both passes" if case.get("backward") else "forward": _attention(case)}
        if case.get("backward"):
            return {"backward": _weighted_backward(case)}
        return {f"{'constant' if constant else 'plain'} weight": _weighted(case, constant) for constant in constants}
    except Error as error:
        if repr(case.name) in str(error):
            raise
        raise Error(f"case {case.name!r}: {error}", error.code) from error
    except TypeError as error:
        raise Error(f"case {case.name!r} has a field of the wrong type; expected integers for its sizes") from error


def launches_of(case: Case, gpu: Gpu, constants: Sequence[bool] = (True, False)) -> Iterator[Launch]:
    """Yields the kernels of the case and of its baseline, for weights that are constants or are not."""
    for variant in filter(None, (case, case.baseline())):
        for graph in graphs_of(variant, constants).values():
            for answers, launches in outline(graph, gpu):
                if not launches:
                    raise Error(f"no engine accepts case {case.name!r} ({'; '.join(answers)})", "unsupported")
                yield from launches


def _attention(case: Case) -> Graph:
    graph = Graph()
    batch, dtype = case["batch"], case["dtype"]
    q = _heads(graph, case, "q", dtype, (batch, case["heads"], case["q_len"], case["head_dim"]))
    k = _cache(graph, case, "k", case["head_dim"])
    if case.get("v_in_k") and isinstance(k, Tensor):
        v: Tensor | Quantized = graph.slice(k, -1, 0, case["v_dim"])
    else:
        v = _cache(graph, case, "v", case["v_dim"])
    options = _attention_options(graph, case)
    forward = graph.sdpa(q, k, v, **options, return_lse_rest=True, name="sdpa")
    for result in forward if case.get("backward") else forward[:1]:
        graph.output(result)
    if case.get("backward"):
        if not (isinstance(k, Tensor) and isinstance(v, Tensor)) or "page_table" in options:
            raise Error("a paged or quantized cache has no backward pass", "unsupported")
        d_o = _like(graph, "d_o", forward[0])
        for gradient in graph.sdpa_backward(q, k, v, forward, d_o, **options, name="sdpa_backward").values():
            graph.output(gradient)
    return graph


def _heads(graph: Graph, case: Case, name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Adds an input (B, H, L, D) in the case's layout, or its tokens end to end."""
    batch, heads, length, size = shape
    layout = case.choice("layout", {"bhsd": "bhsd", "bshd": "bshd"})
    if case.get("packed"):
        spread = case.get("lengths") == "spread" and length == case["kv_len"]
        tokens = batch * (length + max(length // 8, 1)) // 2 if spread else batch * length
        return graph.input(name, dtype, (heads, tokens, size), strides=(size, heads * size, 1))
    return graph.input(name, dtype, shape, layout=layout)


def _cache(graph: Graph, case: Case, name: str, size: int) -> Tensor | Quantized:
    page = case.get("page_size")
    shape = case["batch"] * (_pages(case) if page else 1), case["kv_heads"], page or case["kv_len"], size
    if not case.get("kv_dtype"):
        return _heads(graph, case, name, case["dtype"], shape)
    scratch = Graph()
    model = scratch.quantize(scratch.input(name, case["dtype"], shape), case["kv_dtype"], case["group"])
    parts = [
        _heads(graph, case, f"{name}.{role}", part.dtype, part.shape)
        if (page or case.get("packed")) and part.shape[2] > 1
        else _like(graph, f"{name}.{role}", part)
        for role, part in zip(("data", "scales", "zero_points"), model.parts, strict=False)
    ]
    return Quantized(parts[0], parts[1], parts[2] if len(parts) > 2 else None, model.dtype, model.group)


def _pages(case: Case) -> int:
    pages: int = -(-case["kv_len"] // case["page_size"])
    return pages


def _attention_options(graph: Graph, case: Case) -> dict[str, Any]:
    batch, heads, q_len, kv_len = case["batch"], case["heads"], case["q_len"], case["kv_len"]
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    if case["mask"] == "bias":
        tensors["mask"] = case["dtype"], (1, heads, q_len, kv_len)
    elif case["mask"] in _DENSE_MASKS:
        tensors["mask"] = "boolean", (batch, 1, 1, kv_len) if case["mask"] == "padding" else (1, 1, q_len, kv_len)
    if case.get("sinks"):
        tensors["sinks"] = "f32", (heads,)
    if case.get("packed"):
        tensors["q_offsets"] = tensors["kv_offsets"] = "s32", (batch + 1,)
    elif case.get("lengths"):
        tensors["kv_lengths"] = "s32", (batch,)
        if case["lengths"] == "spread" and q_len == kv_len:
            tensors["q_lengths"] = "s32", (batch,)
    if case.get("page_size"):
        tensors["page_table"] = "s32", (batch, _pages(case))
    return {name: graph.input(name, *description) for name, description in tensors.items()} | {
        "causal": case.choice("mask", _CAUSAL | _DENSE_MASKS),
        "softcap": case.get("softcap"),
        "window": (case["sliding"] - 1, 0) if case.get("sliding") else None,
    }


def _like(graph: Graph, name: str, model: Tensor) -> Tensor:
    return graph.input(name, model.dtype, model.shape, strides=model.strides)


def _operands(graph: Graph, case: Case, constant: bool) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Returns x, the weight, and the options that both passes take."""
    options: dict[str, Any] = {"tf32": case.get("math") == "tf32", "name": case["op"]}
    if case["op"] == "linear":
        layout, x_shape, weight_shape = "contiguous", [case["m"], case["k"]], [case["n"], case["k"]]
    else:
        options |= {key: case[key] for key in ("stride", "padding", "dilation", "groups", "transposed")}
        layout = case.choice("layout", {name: name for name in ("channels_first", "channels_last")})
        first, second = (case["in_channels"], case["out_channels"])[:: 1 if case["transposed"] else -1]
        x_shape = [case["batch"], case["in_channels"], *case["size"]]
        weight_shape = [first, second // max(case["groups"], 1), *[case["kernel"]] * len(case["size"])]
    x = graph.input("x", case["dtype"], x_shape, layout=layout)
    if not constant:
        return x, graph.input("weight", x.dtype, weight_shape, layout=layout), options
    description = describe(x.dtype, weight_shape, layout, None)
    return x, _native.constant_without_data(graph.native, "weight", description), options


def _weighted(case: Case, constant: bool) -> Graph:
    graph = Graph()
    x, weight, options = _operands(graph, case, constant)
    layer = getattr(graph, case["op"])
    model = layer(x, weight, **options)  # No output needs it, so it only shows the result's shape.
    bias = graph.input("bias", x.dtype, (model.shape[1],)) if case["bias"] else None
    post = [(op, _like(graph, f"operand {i}", model)) if op in BINARY else op for i, op in enumerate(case["post"])]
    graph.output(layer(x, weight, bias, post=post, **options))
    return graph


def _weighted_backward(case: Case) -> Graph:
    graph = Graph()
    x, weight, options = _operands(graph, case, constant=False)
    dy = _like(graph, "dy", getattr(graph, case["op"])(x, weight, **options))
    for gradient in getattr(graph, f"{case['op']}_backward")(dy, x, weight, **options)[: 3 if case["bias"] else 2]:
        graph.output(gradient)
    return graph
