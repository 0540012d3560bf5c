"""The kernels that a graph needs on a GPU, which need not be there."""

import logging
import multiprocessing
import re
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import NamedTuple

from fusium import _native
from fusium._errors import Error
from fusium._graph import Graph, device_index


class Gpu(NamedTuple):
    """All that the choice of kernels depends on."""

    arch: int
    multiprocessors: int
    shared_bytes: int
    l2_bytes: int

    @staticmethod
    def named(name: str) -> "Gpu":
        """Takes a device of this machine, a known model, or what `str` makes of a Gpu."""
        known = _native.known_gpus()
        if name.lower() in known:
            return Gpu(*known[name.lower()])
        if re.fullmatch(r"cuda(:\d{1,4})?", name):
            return Gpu(*_native.describe_gpu(device_index(name)))
        if match := re.fullmatch(r"sm_(\d{2,3}):([1-9]\d{0,3}):([1-9]\d{4,6}):([1-9]\d{0,11})", name):
            return Gpu(*map(int, match.groups()))
        raise Error(
            f"there is no GPU {name!r}; expected cuda:N, one of {', '.join(known)}, or a description that "
            f"`fusium info` prints, such as {Gpu(*known['h100'])}"
        )

    def __str__(self) -> str:
        return "sm_" + ":".join(map(str, self))


class Launch(NamedTuple):
    """A kernel, and how it is started."""

    kernel: str
    source: str
    blocks: int
    threads: int
    shared_bytes: int


class Step(NamedTuple):
    """Each engine's answer, and the launches of the first that accepts."""

    answers: list[str]
    launches: list[Launch]


def outline(graph: Graph, gpu: Gpu) -> list[Step]:
    """Plans the graph without compiling or loading anything."""
    steps = _native.outline(graph.native, gpu)
    return [Step(answers, [Launch(*launch) for launch in launches]) for answers, launches in steps]


def compile_all(launches: Iterable[Launch], gpu: Gpu, jobs: int) -> Iterator[tuple[Launch, float]]:
    """Puts the kernels into the cache, and yields each with its seconds when it is there."""
    # Threads would wait for each other in NVRTC, and a process that has started CUDA cannot fork.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(_compile, launch.source, gpu.arch): launch for launch in launches}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(source: str, arch: int) -> float:
    logging.getLogger("fusium").disabled = True
    start = time.perf_counter()
    _native.compile(source, arch)
    seconds = time.perf_counter() - start
    if not _native.is_compiled(source, arch):
        raise OSError(f"cannot write to the cache's folder {_native.cache_folder()!r}; set FUSIUM_CACHE_DIR to another")
    return seconds
