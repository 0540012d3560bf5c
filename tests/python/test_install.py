"""Fusium as it is installed, used from outside the checkout. The slow tests install the last commit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fusium

ROOT = Path(__file__).parents[2]
REPOSITORY = f"git+{ROOT.as_uri()}"
OUTSIDE = ROOT / "tests" / "outside"
WITHOUT_CHECKOUT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}


def run(*words, env=WITHOUT_CHECKOUT, cwd="/", status=0):
    result = subprocess.run(words, env=env, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def test_an_outside_project_finds_and_links_the_cmake_package(tmp_path):
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    run("cmake", "-G", "Ninja", "-S", OUTSIDE, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build" / "outside") == "25, and an error is caught\n"
    assert str(ROOT / "build") not in run("ldd", tmp_path / "build" / "outside")


class Environment:
    """A new virtual environment, whose programs run with no compiler on their PATH."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin" / "python"
        run(sys.executable, "-m", "venv", folder)

    def install(self, *words):
        run(self.python, "-m", "pip", "install", "--no-compile", *words)

    def run(self, *words):
        return run(*words, env={"PATH": str(self.folder / "bin"), "HOME": str(self.folder)})

    def assert_compiles_for_a_gpu(self):
        assert str(self.folder) in self.run("fusium", "info").split("compiler")[1].splitlines()[0]
        cases = ROOT / "bench" / "workloads" / "gpu.jsonl"
        report = self.run("fusium", "precompile", cases, "--only", "decode-u4", "bert-ffn-in", "--device", "h100")
        assert "Compiled 0" not in report
        assert list((self.folder / ".cache" / "fusium").iterdir())


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path)  # PyTorch takes gigabytes.


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, REPOSITORY)
    (path,) = folder.glob("*.whl")
    return path


@pytest.mark.slow
def test_the_wheel_needs_only_numpy(environment, wheel):
    environment.install(wheel)
    report = json.loads(environment.run("python", OUTSIDE / "with_numpy.py"))
    assert not report["has_torch"]
    own = {Path(path).name.split(".")[0] for path in report["libraries"] if "site-packages/fusium/" in path}
    assert own >= {"_native", "libgomp"}
    assert environment.run("fusium", "--version") == f"Fusium {fusium.__version__}\n"
    environment.install(f"{wheel}[cuda]")
    environment.assert_compiles_for_a_gpu()


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "instructions"), [("Haswell", "AVX2"), ("Nehalem", "SSE2")])
def test_the_wheel_runs_on_older_processors(environment, wheel, processor, instructions):
    qemu = shutil.which("qemu-x86_64")
    assert qemu, "this test needs qemu-user"
    environment.install(wheel)
    report = json.loads(environment.run(qemu, "-cpu", processor, environment.python, OUTSIDE / "with_numpy.py"))
    assert report["devices"]["cpu"].startswith(instructions)


@pytest.mark.slow
def test_the_wheel_has_types(environment, wheel, tmp_path):
    environment.install(wheel)
    program = "import fusium\nreveal_type(fusium.Graph().input('x').shape)\nfusium.sdpa(1, 2, 3, causal='up')"
    check = sys.executable, "-m", "mypy", "--strict", "--python-executable", environment.python, "-c", program
    report = run(*check, cwd=tmp_path, status=1)
    assert 'Revealed type is "tuple[int, ...]"' in report
    assert 'Argument "causal"' in report
    assert "Found 1 error" in report


@pytest.mark.slow
@pytest.mark.parametrize("torch", ["torch==2.11.*", "torch"], ids=["2.11", "newest"])
def test_the_wheel_and_the_repository_work_with_pytorch(environment, wheel, torch):
    environment.install(torch)
    for source in (wheel, REPOSITORY):
        run(environment.python, "-m", "pip", "uninstall", "--yes", "fusium")
        environment.install(source)
        for first in ("torch", "fusium"):
            program = f"import {first}, runpy; runpy.run_path('{OUTSIDE / 'with_torch.py'}')"
            report = json.loads(environment.run("python", "-c", program))
            assert set(report["served"]) >= {"sdpa", "linear", "conv"}
            assert len(report["openmp"]) == 1
        shutil.rmtree(environment.folder / ".cache", ignore_errors=True)
        environment.assert_compiles_for_a_gpu()
