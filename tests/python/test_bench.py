import json
from pathlib import Path

import pytest

import fusium
from fusium.__main__ import main

WORKLOADS = Path(__file__).parents[2] / "bench" / "workloads"


def test_times_a_case_beside_its_peers(device, tmp_path, capsys):
    record, chart = tmp_path / "times.json", tmp_path / "chart.png"
    flags = ["--device", device, "--only", "small-f32", "--peers", "pytorch", "--json", record, "--chart", chart]
    assert main(["bench", str(WORKLOADS / "cpu.jsonl"), *map(str, flags)]) == 0
    (case,) = json.loads(record.read_text())["cases"]
    assert case["microseconds"].keys() == {"fusium", "pytorch"}
    assert "small-f32" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_gets_no_time(monkeypatch, capsys):
    monkeypatch.setattr(fusium, "sdpa", lambda q, *_, **__: q)
    assert main(["bench", str(WORKLOADS / "cpu.jsonl"), "--device", "cpu", "--only", "small-f32"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("\n{", [], "line 2"),
        ('{"name": "a"}', [], "case 'a' has no field 'op'"),
        ('{"name": "a"}', ["--only", "b*"], "no case that matches b*"),
        ('{"name": "a"}', ["--device", "tpu"], "no device 'tpu'"),
        ('{"name": "a"}', ["--peers", "mkl"], "no peer 'mkl'"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, text, flags, message):
    path = tmp_path / "cases.jsonl"
    path.write_text(text)
    assert main(["bench", str(path), *flags]) == 2
    assert message in capsys.readouterr().err
