"""What the commands of `fusium` do. Each returns its exit status."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from fusium import _native
from fusium._case_graphs import graphs_of
from fusium._cases import Case, read_cases
from fusium._errors import Error
from fusium._graph import device_index
from fusium._kernels import Gpu, Launch, Step, compile_all, outline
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
    needed = {launch.source: launch for case in cases for launch in _launches(case, gpu)}
    missing = [launch for source, launch in needed.items() if not _native.is_compiled(source, gpu.arch)]
    start = time.monotonic()
    for done, launch in enumerate(compile_all(missing, gpu, jobs or len(os.sched_getaffinity(0))), 1):
        print(f"[{done}/{len(missing)}] {launch.kernel.partition('<')[0]}", file=sys.stderr)
    print(f"{len(cases)} case(s) need {len(needed)} kernel(s) on {gpu}.")
    print(f"Compiled {len(missing)} in {time.monotonic() - start:.0f} s. The cache has {_cache_summary()}")
    return 0


def bench(
    workloads: Path,
    only: Sequence[str] | None,
    device: str | None,
    peers: Sequence[str] | None,
    json: Path | None,
    chart: Path | None,
) -> int:
    """Checks and times the cases."""
    try:
        from fusium.bench import run  # noqa: PLC0415 (it needs the optional packages)
    except ModuleNotFoundError as error:
        raise Error(f"bench needs {error.name}; install fusium[bench]", "unsupported") from error
    return run(workloads, device, only, peers, json, chart)


def bench_models(
    models: Sequence[str], modes: Sequence[str], device: str | None, json: Path | None, profile: bool, check: bool
) -> int:
    """Checks and times whole models."""
    try:
        from fusium.bench._models import run_models  # noqa: PLC0415 (it needs the optional packages)

        return run_models(models, modes, device, json, timed=not check, profiled=profile)
    except ModuleNotFoundError as error:
        raise Error(f"bench-models needs {error.name}; install fusium[bench,models]", "unsupported") from error


def bench_accuracy(devices: Sequence[str | None], save: Path | None, load: Path | None) -> int:
    """Prints Fusium's errors beside PyTorch's."""
    try:
        from fusium.bench._accuracy import run_accuracy  # noqa: PLC0415 (it needs the optional packages)

        run_accuracy(devices, save, load)
    except ModuleNotFoundError as error:
        raise Error(f"bench-accuracy needs {error.name}; install fusium[bench,models]", "unsupported") from error
    return 0


def _launches(case: Case, gpu: Gpu) -> Iterator[Launch]:
    baseline = case.baseline()
    for graph in [*graphs_of(case).values(), *(graphs_of(baseline).values() if baseline else ())]:
        for answers, launches in outline(graph, gpu):
            if not launches:
                raise Error(f"no engine accepts case {case.name!r} ({'; '.join(answers)})", "unsupported")
            yield from launches


def _cache_summary() -> str:
    sizes = [Path(file).stat().st_size for file in _native.cache_files()]
    folder = _native.cache_folder() or "no folder, since neither FUSIUM_CACHE_DIR nor HOME is set"
    return f"{len(sizes)} kernel(s), {sum(sizes) / 1e6:.1f} MB, in {folder}"
