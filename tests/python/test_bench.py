import copy
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fusium
from fusium.__main__ import main
from fusium.bench import _measure, _model_zoo, _models, _timing, _turns
from fusium.bench._results import Record

WORKLOADS = Path(__file__).parents[2] / "bench" / "workloads"


def test_times_a_case_beside_its_peers(device, tmp_path, capsys):
    record, chart = tmp_path / "times.json", tmp_path / "chart.png"
    flags = ["--device", device, "--only", "small-f32", "--peers", "pytorch", "--json", record, "--chart", chart]
    assert main(["bench", str(WORKLOADS / "cpu.jsonl"), *map(str, flags)]) == 0
    (case,) = json.loads(record.read_text())["cases"]
    assert case["microseconds"].keys() == {"fusium", "pytorch"}
    assert "small-f32" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


SMALL = {"op": "sdpa", "dtype": "f16", "layout": "bshd", "backward": False, "mask": "none", "batch": 3}
SMALL |= {"heads": 4, "kv_heads": 2, "q_len": 64, "kv_len": 64, "head_dim": 64, "v_dim": 64}


@pytest.fixture
def bench(device, tmp_path, monkeypatch):
    """Runs changed copies of a small case, and returns their records."""
    monkeypatch.setattr(_timing, "_ROUNDS", 1)
    monkeypatch.setattr(_timing, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(_timing, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(_measure, "input_sets", lambda *_: 1)

    def run(changes, *peers, status=0):
        cases, record = tmp_path / "cases.jsonl", tmp_path / "times.json"
        cases.write_text("\n".join(json.dumps(SMALL | {"name": str(change)} | change) for change in changes))
        assert main(["bench", str(cases), "--device", device, "--json", str(record), "--peers", *peers]) == status
        return json.loads(record.read_text())["cases"]

    return run


def test_masked_and_quantized_cases_agree_with_their_peers(bench):
    changes = [{"mask": mask, "documents": 3, "window": 9} for mask in ("padding", "documents", "window", "bias")]
    changes += [{"mask": "causal_bottom_right", "q_len": 4}, {"kv_dtype": "u4", "group": 32, "q_len": 1}]
    for case in bench(changes, "pytorch", "bmm", "bmm-folded"):
        assert case["microseconds"].keys() == {"fusium", "pytorch", "bmm", "bmm-folded"}, case


def test_both_passes_agree_with_their_peers(bench):
    changes = [{"backward": True, "mask": mask, "documents": 3} for mask in ("causal", "documents", "bias")]
    for case in bench(changes, "pytorch", "bmm", "bmm-folded"):
        assert case["microseconds"].keys() == {"fusium", "pytorch", "bmm", "bmm-folded"}, case


def test_an_option_is_timed_beside_its_baseline(bench, capsys):
    options = [
        {"v_in_k": True, "v_dim": 32},
        {
            "page_size": 16,
            "lengths": "spread",
            "q_len": 2,
            "mask": "causal_bottom_right",
            "kv_dtype": "u4",
            "group": 32,
        },
        {"packed": True, "lengths": "spread", "mask": "causal"},
        {"lengths": "spread", "sliding": 5, "mask": "causal", "softcap": 2, "sinks": True},
    ]
    for case in bench([option | {"baseline": {key: SMALL.get(key) for key in option}} for option in options]):
        assert case["microseconds"].keys() == {"fusium", "baseline"}, case
    assert capsys.readouterr().out.count("%") == len(options)


LINEAR = {"op": "linear", "m": 5, "n": 24, "k": 32, "bias": True, "post": []}
CONV = {"op": "conv", "in_channels": 8, "out_channels": 8, "size": [9], "kernel": 3, "stride": 1, "padding": 1}
CONV |= {"dilation": 1, "groups": 1, "transposed": False, "layout": "channels_first", "bias": True, "post": []}


def test_the_drop_in_is_timed_beside_stock_pytorch(bench):
    operations = {"mask": "causal_bottom_right", "q_len": 4}, LINEAR, CONV
    fusium.torch.reset_stats()
    cases = bench([op | {"backward": back} for op in operations for back in (False, True)], "pytorch", "--drop-in")
    assert [case["microseconds"].keys() for case in cases] == [{"fusium", "pytorch"}] * 6
    served = {operation for operation, _ in fusium.torch.stats().served}
    assert served >= {"sdpa", "linear", "linear_backward", "conv", "conv_backward"}
    assert "lacks its options" in bench([{"softcap": 2}], "pytorch", "--drop-in")[0]["left_out"]["fusium"]


def test_an_engine_is_forced(bench, device):
    engine = "reference" if device == "cpu" else "sm80"
    fusium.torch.reset_stats()
    bench([LINEAR], "--drop-in", "--engine", engine)
    assert fusium.torch.stats().served.keys() == {("linear", engine)}


def test_an_interrupted_run_is_resumed(bench, tmp_path, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fusium, "linear", interrupt)
        (first,) = bench([{}, LINEAR], status=130)
    kept, second = bench([{}, LINEAR], "--resume")
    assert (kept, list(second["microseconds"])) == (first, ["fusium"])
    bench([{}], "--resume", "--drop-in", status=2)
    assert "the run to resume was on" in capsys.readouterr().err
    bench([{}], "bmm", "--resume", status=2)
    assert "the run to resume had the peers" in capsys.readouterr().err


def test_times_are_saved_through_a_link(tmp_path):
    link, target = tmp_path / "latest.json", tmp_path / "times.json"
    link.symlink_to(target)
    record = Record("A card", "2", peers=["flash"])
    record.save(link)
    assert link.is_symlink()
    assert Record.load(target) == record


def test_saved_times_give_tables_and_a_chart(tmp_path, capsys):
    times = {"a": {"fusium": 1, "cudnn": 8, "flash": 9}, "b": {"fusium": 4, "flex": 2}, "c": {"fusium": 1, "bmm": 2}}
    cases = [{"name": name, "family": "g" if name == "c" else "f", "microseconds": times[name]} for name in times]
    record, tables, chart = (tmp_path / name for name in ("times.json", "tables.md", "chart.svg"))
    record.write_text(json.dumps({"device": "A card", "torch": "2", "cases": cases}))
    assert main(["bench-report", str(record), "--markdown", str(tables), "--chart", str(chart)]) == 0
    rows = "| f | 2 | 2.00 | 0.50 | b |", "| all | 3 | 2.00 | 0.50 | b |", "| a | 1.0 | cudnn | 8.0 | 8.00 |"
    assert set(rows) < set(tables.read_text(encoding="utf-8").splitlines())
    assert "on 3 workloads" in chart.read_text(encoding="utf-8")
    assert main(["bench-report", __file__]) == 2
    assert "is not what `fusium bench --json` writes" in capsys.readouterr().err


def test_a_turn_alone_excludes_all_others():
    turns, inside, seen = _turns.Turns(8), [], set()

    def work(own):
        for use in ["shared", "alone", "none"] * 10:
            own.change(use)
            if use != "none":
                inside.append(use)
                seen.add(tuple(inside))
                time.sleep(0.001)
                inside.remove(use)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [copy.copy(turns) for _ in range(8)]))
    assert {uses for uses in seen if "alone" in uses} == {("alone",)}
    assert max(map(len, seen)) > 1


@pytest.mark.gpu
def test_workers_share_a_gpu(tmp_path):
    cases, record = tmp_path / "cases.jsonl", tmp_path / "times.json"
    cases.write_text("\n".join(json.dumps(SMALL | {"name": name}) for name in "abc"))
    assert main(["bench", str(cases), "--jobs", "2", "--peers", "flash", "--json", str(record)]) == 0
    results = json.loads(record.read_text())["cases"]
    assert [(case["name"], len(case["microseconds"])) for case in results] == [("a", 2), ("b", 2), ("c", 2)]


def test_a_wrong_result_gets_no_time(monkeypatch, capsys):
    monkeypatch.setattr(fusium, "sdpa", lambda q, *_, **__: q)
    assert main(["bench", str(WORKLOADS / "cpu.jsonl"), "--device", "cpu", "--only", "small-f32"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("\n{", [], "line 2"),
        ('{"name": 3}', ["--only", "a"], "line 1: expected strings"),
        ('{"name": "a"}', [], "case 'a' has no field 'op'"),
        ('{"name": "a"}', ["--only", "b*"], "no case that matches b*"),
        ('{"name": "a"}', ["--device", "tpu"], "no device 'tpu'"),
        ('{"name": "a"}', ["--peers", "mkl"], "no peer 'mkl'"),
        ('{"name": "a"}', ["--engine", "sm70"], "no engine 'sm70'"),
        ('{"name": "a"}', ["--device", "cpu", "--jobs", "2"], "only 1 on the CPU"),
        ('{"name": "a"}', ["--resume"], "needs the --json file"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, text, flags, message):
    path = tmp_path / "cases.jsonl"
    path.write_text(text)
    assert main(["bench", str(path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_backward_case_is_checked_and_timed(tmp_path):
    results = tmp_path / "results.json"
    flags = "--device", "cpu", "--only", "mlp-train", "--peers", "--json", str(results)
    assert main(["bench", str(WORKLOADS / "cpu.jsonl"), *flags]) == 0
    assert [list(case["microseconds"]) for case in json.loads(results.read_text())["cases"]] == [["fusium"]]


def test_a_whole_model_is_checked_timed_and_profiled(tmp_path, capsys, monkeypatch):
    def build(batch):
        layers = torch.nn.Conv1d(4, 8, 3), torch.nn.Linear(6, 5)
        return torch.nn.Sequential(*layers), (torch.randn(batch, 4, 8),)

    monkeypatch.setitem(_model_zoo.MODELS, "small", _model_zoo.Model(build, torch.float32, 2, 2))
    monkeypatch.setattr(_models, "_ROUND_SECONDS", 0.01)
    words = ["bench-models", "small", "--device", "cpu", "--modes", "eager", "train"]
    assert main([*words, "--profile", "--json", str(tmp_path / "times.json")]) == 0
    records = json.loads((tmp_path / "times.json").read_text())["models"]
    assert [(record["mode"], record["ratio"] > 0) for record in records] == [("eager", True), ("train", True)]
    assert "aten::convolution" in capsys.readouterr().out

    monkeypatch.setattr(fusium.torch._convolution, "run_layer", lambda *_: torch.ones(2, 8, 6))
    assert main([*words, "--check"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 2


def errors_in(table):
    """Returns Fusium's and PyTorch's error in each cell, by operation and type."""
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[4:]]
    return {(row[0], row[1]): [tuple(map(float, cell.split(" / "))) for cell in row[2:]] for row in rows}


def assert_errors_are_those_of_rounding(table):
    ranges = {"f32": (1e-9, 3e-6), "f16": (1e-4, 2e-3), "bf16": (1e-3, 1.6e-2)}
    errors = errors_in(table)
    assert len(errors) == 18
    for (_, dtype), (random, pretrained) in errors.items():
        assert all(ranges[dtype][0] < error < ranges[dtype][1] for error in (*random, *pretrained))
    assert {engine for _, engine in fusium.torch.stats().served} == {"simd"}


def test_accuracy_is_measured_beside_pytorchs(tmp_path, capsys, monkeypatch):
    shapes = {
        "attention": [(1, 2, 20, 16)] * 4,
        "linear": [(9, 24), (32, 24), (32,), (9, 32)],
        "convolution": [(1, 4, 6, 6), (8, 4, 3, 3), (1, 8, 6, 6)],
    }
    activations = {name: [torch.rand(size) - 0.5 for size in sizes] for name, sizes in shapes.items()}
    torch.save(activations, tmp_path / "small.pt")
    words = ["bench-accuracy", "--device", "cpu", "--load"]
    assert main([*words, str(tmp_path / "small.pt"), "--save", str(tmp_path / "again.pt")]) == 0
    assert_errors_are_those_of_rounding(capsys.readouterr().out)

    monkeypatch.setattr(fusium.torch._convolution, "run_layer", lambda x, *_: x.new_zeros(1, 8, 6, 6))
    assert main([*words, str(tmp_path / "again.pt")]) == 0
    for ours, stock in errors_in(capsys.readouterr().out)["convolution", "f32"]:
        assert (ours, stock < 3e-6) == (1, True)

    assert main([*words, __file__]) == 2
    assert "holds no activations" in capsys.readouterr().err


@pytest.mark.slow
def test_accuracy_on_pretrained_models(capsys):
    assert main(["bench-accuracy", "--device", "cpu"]) == 0
    assert_errors_are_those_of_rounding(capsys.readouterr().out)


def test_host_costs_need_a_gpu(capsys):
    assert main(["bench-host", str(WORKLOADS / "gpu.jsonl"), "--device", "cpu"]) == 2
    assert "expected a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_host_costs_are_measured(capsys):
    assert main(["bench-host", str(WORKLOADS / "gpu.jsonl"), "--only", "calls"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| attention")]
    assert [float(row[1]) > 0 for row in rows] == [True]
