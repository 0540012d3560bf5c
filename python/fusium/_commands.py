"""What the commands of `fusium` do. Each returns its exit status."""

import importlib
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusium import _native
from fusium._case_graphs import graphs_of, launches_of
from fusium._cases import read_cases
from fusium._errors import Error
from fusium._graph import device_index
from fusium._kernels import Gpu, Step, compile_all, outline
from fusium._runtime import devices


def info() -> int:
    """Prints the devices with their engines, the compiler and the cache."""
    print(f"Fusium {_native.VERSION}")
    for name, description in devices().items():
        print(f"{name:10}{description}")
        print(f"{'':10}engines: {', '.join(_native.engines(device_index(name)))}")
        if name != "cpu":
            print(f"{'':10}on another machine: --device {Gpu.named(name)}")
    try:
        _native.start_driver()
    except Error as error:
        print(f"{'cuda':10}{error}")
    try:
        print(f"{'compiler':10}{_native.describe_compiler()}")
    except Error as error:
        print(f"{'compiler':10}{error}")
    print(f"{'cache':10}{_cache_summary()}")
    return 0


def clear_cache() -> int:
    """Deletes the compiled kernels, and nothing else that their folder holds."""
    summary = _cache_summary()
    for file in _native.cache_files():
        Path(file).unlink(missing_ok=True)
    print(f"Removed {summary}")
    return 0


def explain(workloads: Path, only: Sequence[str] | None, device: str | None) -> int:
    """Prints each engine's answer for each step of each case, and a GPU's kernels."""
    device = device or ("cuda:0" if "cuda:0" in devices() else "cpu")
    gpu = None if device == "cpu" else Gpu.named(device)
    for case in read_cases(workloads, only):
        for way, graph in graphs_of(case).items():
            print(f"{case.name} ({way}) on {device}")
            for answers, launches in [Step(graph.explain(), [])] if gpu is None else outline(graph, gpu):
                for answer in answers:
                    print(f"  {answer}")
                for kernel, _, blocks, threads, shared_bytes in launches:
                    print(f"    {blocks} x {threads} threads, {shared_bytes} bytes shared: {kernel}")
    return 0


def precompile(workloads: Sequence[Path], only: Sequence[str] | None, device: str | None, jobs: int | None) -> int:
    """Compiles the kernels of the cases, and of their baselines, that the cache lacks."""
    if device == "cpu":
        raise Error("the CPU's kernels are built into Fusium; expected a GPU as --device")
    if device is None and "cuda:0" not in devices():
        raise Error(f"there is no GPU here; name one with --device, such as {', '.join(_native.known_gpus())}")
    if jobs is not None and jobs < 1:
        raise Error(f"--jobs is {jobs}; expected at least 1")
    gpu = Gpu.named(device or "cuda:0")
    cases = [case for path in workloads for case in read_cases(path, only)]
    needed = {launch.source: launch for case in cases for launch in launches_of(case, gpu)}
    missing = [launch for source, launch in needed.items() if not _native.is_compiled(source, gpu.arch)]
    start = time.monotonic()
    for done, (launch, seconds) in enumerate(compile_all(missing, gpu, jobs or len(os.sched_getaffinity(0))), 1):
        print(f"[{done}/{len(missing)}] {launch.kernel.partition('<')[0]}, {seconds:.1f} s", file=sys.stderr)
    print(f"{len(cases)} case(s) need {len(needed)} kernel(s) on {gpu}.")
    print(f"Compiled {len(missing)} in {time.monotonic() - start:.0f} s. The cache has {_cache_summary()}")
    return 0


def benchmark(module: str) -> Callable[..., int]:
    """Returns the command that is `run` in a module of fusium.bench, which needs the optional packages."""

    def command(**arguments: Any) -> int:
        try:
            status: int = importlib.import_module(f"fusium.bench.{module}").run(**arguments)
        except ModuleNotFoundError as error:
            extras = "bench,models" if error.name in ("timm", "transformers") else "bench"
            raise Error(f"the benchmark needs {error.name}; install fusium[{extras}]", "unsupported") from error
        return status

    return command


def _cache_summary() -> str:
    sizes = [Path(file).stat().st_size for file in _native.cache_files()]
    folder = _native.cache_folder() or "no folder, since neither FUSIUM_CACHE_DIR nor HOME is set"
    return f"{len(sizes)} kernel(s), {sum(sizes) / 1e6:.1f} MB, in {folder}"
