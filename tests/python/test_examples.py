import subprocess
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[2] / "build" / "examples"


def run(name, *flags):
    return subprocess.run([PROGRAMS / name, *flags], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("name", "combinations"), [("sdpa", 6), ("layers", 12), ("decode", 6)])
def test_every_combination_is_verified(device, name, combinations):
    result = run(name, "--device", "cuda:0" if device == "cuda" else "cpu", "--verify-cpu")
    assert (result.returncode, result.stdout.count("verified")) == (0, combinations), result


def test_flags_choose_one_combination():
    result = run("sdpa", "--device", "cpu", "--dtype", "fp16", "--layout", "bshd", "--engine", "reference")
    _, summary, outputs = result.stdout.splitlines()
    assert summary.startswith("f16 bshd: engine reference")
    assert len([float(word) for word in outputs.split()]) == 10


def test_a_refused_combination_is_skipped_with_its_reason():
    result = run("sdpa", "--device", "cpu", "--engine", "sm90")
    assert (result.returncode, result.stdout.count("skipped: engine 'sm90' does not run on cpu")) == (0, 6)


@pytest.mark.parametrize("flags", [["--fast"], ["--dtype"], ["--dtype", "f8"], ["--engine", "fast"]], ids=" ".join)
def test_a_bad_flag_is_named(flags):
    result = run("sdpa", *flags)
    assert result.returncode == 2
    assert flags[-1] in result.stderr
