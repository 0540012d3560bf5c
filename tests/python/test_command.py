import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusium
from fusium.__main__ import main
from fusium._case_graphs import graphs_of
from fusium._cases import Case
from fusium._kernels import Gpu, outline
from fusium.bench._attention import Attention
from fusium.bench._weighted import Weighted

WORKLOADS = sorted((Path(__file__).parents[2] / "bench" / "workloads").glob("*.jsonl"))
LINEAR = {"name": "mlp", "op": "linear", "dtype": "f16", "m": 64, "n": 64, "k": 64, "bias": True, "post": ["relu"]}
CONV = LINEAR | {"op": "conv", "batch": 2, "in_channels": 32, "out_channels": 64, "size": [9, 9], "kernel": 3}
CONV |= {"stride": 2, "padding": 1, "dilation": 1, "groups": 1, "transposed": False, "layout": "channels_last"}
SDPA = {"name": "attention", "op": "sdpa", "dtype": "f16", "layout": "bshd", "backward": False, "mask": "none"}
SDPA |= {"batch": 3, "heads": 4, "kv_heads": 2, "q_len": 256, "kv_len": 256, "head_dim": 64, "v_dim": 64}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSIUM_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def workload(tmp_path):
    def write(*cases):
        path = tmp_path / "cases.jsonl"
        path.write_text("\n".join(map(json.dumps, cases)))
        return str(path)

    return write


def python(*words, **variables):
    variables["PYTHONPATH"] = str(Path(fusium.__file__).parents[1])
    result = subprocess.run(
        [sys.executable, *words], env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result


def test_info_shows_devices_engines_compiler_and_cache(device, cache, capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for part in (fusium.__version__, *fusium.devices().values(), "simd, reference", "NVRTC 1", str(cache)):
        assert part in text
    if device == "cuda":
        assert Gpu.named(text.split("--device ")[1].split()[0]) == Gpu.named("cuda:0")


def test_info_says_what_is_missing():
    assert "was not found (tried /nowhere)" in python("-m", "fusium", "info", FUSIUM_NVRTC="/nowhere").stdout


@pytest.mark.parametrize(
    ("device", "lines"),
    [
        ("cpu", ["sdpa: simd accepts", "sdpa_backward: reference refuses"]),
        ("h100", ["sdpa: sm90 accepts", "SdpaSm90<", "SdpaBackwardSm90<"]),
        ("sm_89:142:101376:75497472", ["sm90 refuses: the GPU has compute capability 8.9", "SdpaBackwardSm80<"]),
    ],
)
def test_explain_gives_each_engines_answer(workload, capsys, cache, device, lines):
    assert main(["explain", workload(SDPA | {"backward": True}), "--device", device]) == 0
    text = capsys.readouterr().out
    assert [line for line in lines if line not in text] == []
    assert not cache.exists()


@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.name)
def test_every_shipped_case_has_kernels(path):
    for fields in map(json.loads, path.read_text().splitlines()):
        for graph in graphs_of(Case(fields["name"], "", fields)).values():
            assert all(step.launches for step in outline(graph, Gpu.named("h100"))), fields["name"]


def graph_of_call(call):
    """Returns the graph of a partial call of one of Fusium's functions."""
    graph = fusium.Graph()

    def added(value):
        if isinstance(value, fusium.Quantized):
            return graph.quantized_input("cache", value)
        if isinstance(value, fusium.Constant):
            return graph.constant("weight", value)
        if isinstance(value, (list, tuple)):
            return type(value)(map(added, value))
        return graph.input("tensor", like=value) if isinstance(value, torch.Tensor) else value

    result = getattr(graph, call.func.__name__)(*added(call.args), **{k: added(v) for k, v in call.keywords.items()})
    graph.output(result[0] if call.func is fusium.sdpa else result)
    return graph


@pytest.mark.parametrize(
    "fields",
    [
        *(SDPA | {"mask": mask, "documents": 3, "window": 9} for mask in ("causal", "padding", "window", "bias")),
        SDPA | {"kv_dtype": "u4", "group": 32, "q_len": 1, "page_size": 16, "lengths": "spread"},
        SDPA | {"kv_dtype": "s8", "group": "channel", "layout": "bhsd"},
        SDPA | {"packed": True, "lengths": "spread", "mask": "causal"},
        SDPA | {"lengths": "spread", "sliding": 5, "mask": "causal", "softcap": 2, "sinks": True},
        LINEAR | {"dtype": "f32", "m": 4, "post": ["add", "gelu"]},
        CONV | {"groups": 2, "post": ["mul"]},
        CONV | {"transposed": True, "layout": "channels_first", "bias": False},
    ],
)
def test_a_case_has_the_kernels_of_the_call_that_bench_times(fields, monkeypatch):
    monkeypatch.setattr(torch.backends, "cudnn", type("Settings", (), {})())  # Weighted would change them.
    case = Case("case", "", fields)
    benchmark = (Attention if fields["op"] == "sdpa" else Weighted)(case, torch.device("cpu"))
    graphs = graph_of_call(benchmark.fusium(benchmark.make_inputs())), next(iter(graphs_of(case).values()))
    called, described = ([x.source for step in outline(g, Gpu.named("h100")) for x in step.launches] for g in graphs)
    assert called == described


def test_precompile_fills_the_cache_and_clear_empties_it(workload, cache, capfd):
    command = ["precompile", workload(LINEAR), "--device", "a100"]
    assert main(command) == 0
    out, err = capfd.readouterr()
    count = len(list(cache.iterdir()))
    assert count > 0
    assert f"Compiled {count} " in out
    assert "is compiling" not in err
    assert main(command) == 0
    assert "Compiled 0 " in capfd.readouterr().out

    others = {cache / "notes.txt", cache / "my.kernel"}
    for path in others:
        path.touch()
    assert main(["cache", "clear"]) == 0
    assert f"Removed {count} " in capfd.readouterr().out
    assert set(cache.iterdir()) == others


def test_precompile_fails_if_the_cache_cannot_be_written(workload, monkeypatch, capsys):
    monkeypatch.setenv("FUSIUM_CACHE_DIR", "/dev/null/kernels")
    assert main(["precompile", workload(LINEAR), "--device", "a100"]) == 2
    assert "cannot write to the cache's folder '/dev/null/kernels" in capsys.readouterr().err


def test_compilation_is_announced_once_through_the_logger():
    script = """
import logging, fusium
logging.basicConfig(format="%(name)s says %(message)s")
for name in "ab":
    fusium._native.compile(f"__global__ void {name}() {{}}", 80)
"""
    assert python("-c", script).stderr.count("fusium says Fusium is compiling") == 1
    assert python("-c", script).stderr == ""


@pytest.mark.gpu
def test_precompiled_cases_run_without_compiling(workload, cache):
    path = workload(SDPA | {"backward": True}, CONV, LINEAR | {"backward": True, "post": []})
    python("-m", "fusium", "precompile", path, "--device", str(Gpu.named("cuda")), CUDA_VISIBLE_DEVICES="")
    before = set(cache.iterdir())
    assert "is compiling" not in python("-m", "fusium", "bench", path, "--peers").stderr
    assert set(cache.iterdir()) == before


@pytest.mark.gpu
def test_a_first_call_on_the_gpu_says_that_it_compiles():
    script = "import fusium, torch; x = torch.ones(8, 8).half().cuda(); fusium.linear(x, x); fusium.quantize(x, 's8')"
    assert python("-c", script).stderr.count("is compiling") == 1


@pytest.mark.parametrize(
    ("case", "flags", "message"),
    [
        (LINEAR, ["--device", "tpu"], "no GPU 'tpu'; expected cuda:N, one of a10, a100, h100"),
        (LINEAR, ["--device", "sm_90:0:232448:1"], "no GPU 'sm_90:0"),
        (LINEAR, ["--device", "cpu"], "expected a GPU"),
        (LINEAR, ["--device", "sm_75:40:65536:4194304"], "no engine accepts case 'mlp'"),
        (LINEAR, ["--jobs", "0"], "--jobs is 0"),
        (LINEAR | {"m": "many"}, [], "case 'mlp' has a field of the wrong type"),
        (LINEAR | {"dtype": "f8"}, [], "case 'mlp': dtype is 'f8'"),
        ({"name": "a", "op": "sdpa"}, [], "case 'a' has no field"),
        (SDPA | {"heads": 3}, [], "case 'attention': sdpa"),
    ],
)
def test_bad_input_is_named(workload, capsys, case, flags, message):
    assert main(["precompile", workload(case), "--device", "h100", *flags]) == 2
    assert message in capsys.readouterr().err
