"""What a GPU's calls cost the host, and how long the first ones take."""

import contextlib
import functools
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional

import fusium.torch
from fusium import _native
from fusium._case_graphs import launches_of
from fusium._cases import read_cases
from fusium._errors import Error
from fusium._kernels import Gpu, compile_all
from fusium.bench._model_zoo import MODELS
from fusium.bench._runner import choose_device
from fusium.bench._workloads import Call

_ROUNDS, _CALLS = 30, 200
"""The calls of a round are too few to fill the GPU's queue, so that none waits."""
_SIZES = 100
_KERNELS, _COMPILERS = 24, 4

_half = functools.partial(torch.randn, dtype=torch.float16, device="cuda")


def _microseconds(calls: Sequence[Call]) -> list[float]:
    """Returns the time of each, without the kernels that it enqueues."""
    torch.cuda.synchronize()
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def _small_calls() -> dict[str, tuple[Call, Call]]:
    """Returns Fusium's and PyTorch's."""
    q, k, v = _half(3, 2, 4, 128, 128)
    rows, matrix, bias = _half(128, 768), _half(768, 768), _half(768)
    image, taps, shift = _half(1, 64, 32, 32), _half(64, 64, 3, 3), _half(64)
    return {
        "attention": (lambda: fusium.sdpa(q, k, v), lambda: functional.scaled_dot_product_attention(q, k, v)),
        "linear and gelu": (
            lambda: fusium.linear(rows, matrix, bias, post=["gelu"]),
            lambda: functional.gelu(functional.linear(rows, matrix, bias)),
        ),
        "convolution and relu": (
            lambda: fusium.conv(image, taps, shift, padding=1, post=["relu"]),
            lambda: functional.relu(functional.conv2d(image, taps, shift, padding=1)),
        ),
    }


def _calls() -> Iterator[str]:
    yield "| Call from Python | Fusium, µs | PyTorch, µs | Share | PyTorch's call through the drop-in, µs |"
    yield "| --- | ---: | ---: | ---: | ---: |"
    served = functools.partial(fusium.torch.enabled, strict=True, force=True)
    for name, (ours, stock) in _small_calls().items():
        medians: list[list[float]] = [[], [], []]
        for _ in range(_ROUNDS):
            medians[0].append(statistics.median(_microseconds([ours] * _CALLS)))
            medians[1].append(statistics.median(_microseconds([stock] * _CALLS)))
            with served():
                medians[2].append(statistics.median(_microseconds([stock] * _CALLS)))
        fused, plain, dropped_in = map(statistics.median, medians)
        yield f"| {name} | {fused:.1f} | {plain:.1f} | {fused / plain:.2f} | {dropped_in:.1f} |"
    whole, bare = _native.time_execute(torch.cuda.current_device())
    yield f"\n`Plan::execute` takes {whole:.1f} µs for that attention, of which the bare launch is {bare:.1f}."


def _sizes() -> Iterator[str]:
    tokens, rows, matrix = _half(1, 8, 1000 + _SIZES, 128), _half(1000 + _SIZES, 768), _half(768, 768)
    images, taps = _half(32 + _SIZES, 64, 32, 32), _half(64, 64, 3, 3)
    lengths = [tokens[:, :, : 1000 + more] for more in range(_SIZES)]
    sweeps = {
        "a prefill's length": [functools.partial(fusium.sdpa, x, x, x, causal=True) for x in lengths],
        "a decoding step's length": [functools.partial(fusium.sdpa, tokens[:, :, :1], x, x) for x in lengths],
        "a linear layer's rows": [functools.partial(fusium.linear, rows[more:], matrix) for more in range(_SIZES)],
        "a convolution's batch": [functools.partial(fusium.conv, images[n:], taps, padding=1) for n in range(_SIZES)],
    }
    yield "| New size | First call, µs | Later calls, µs |\n| --- | ---: | ---: |"
    for name, calls in sweeps.items():
        first, later = (statistics.median(_microseconds(calls)) for _ in range(2))
        yield f"| {name} | {first:.0f} | {later:.0f} |"


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FUSIUM_CACHE_DIR=folder):
        yield


def _compilation(workloads: Path) -> Iterator[str]:
    gpu = Gpu.named(f"cuda:{torch.cuda.current_device()}")
    kernels = {launch.source: launch for case in read_cases(workloads, None) for launch in launches_of(case, gpu)}
    sample = random.Random(0).sample(list(kernels.values()), min(_KERNELS, len(kernels)))
    with _empty_cache():
        seconds = [taken for _, taken in compile_all(sample, gpu, _COMPILERS)]
    yield (
        f"A kernel compiles in {statistics.median(seconds):.1f} s at the median and {max(seconds):.1f} s at most, "
        f"in a sample of {len(sample)} of the {len(kernels)} that `{workloads.name}` needs."
    )


def _first_passes(device: torch.device) -> list[float]:
    """Returns the seconds of ResNet-50's first two forward passes in this process."""
    logging.getLogger("fusium").disabled = True
    with torch.cuda.device(device), device:
        model, inputs = MODELS["resnet"].build(MODELS["resnet"].gpu_size)
        model.eval()

        def forward() -> None:
            model(*inputs)
            torch.cuda.synchronize()

        with fusium.torch.enabled(strict=True, force=True), torch.no_grad():
            return [taken / 1e6 for taken in _microseconds([forward] * 2)]


def _start(device: torch.device) -> Iterator[str]:
    def in_new_process() -> list[float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_first_passes, device).result()

    with _empty_cache():
        (cold, _), (warm, later) = in_new_process(), in_new_process()
        yield (
            f"ResNet-50's first forward pass in a process takes {cold:.1f} s with an empty cache, in which it compiles "
            f"{len(_native.cache_files())} kernels, and {warm:.2f} s with a warm one. The next takes {later:.2f} s."
        )


def run(workloads: Path, parts: Sequence[str], device: str | None) -> int:
    """Is `fusium bench-host`. Prints Markdown."""
    chosen, title = choose_device(device)
    if chosen.type != "cuda":
        raise Error("bench-host measures what a GPU's calls cost; expected a GPU as --device")
    measures: dict[str, Callable[[], Iterator[str]]] = {"calls": _calls, "sizes": _sizes}
    measures |= {"compile": lambda: _compilation(workloads), "start": lambda: _start(chosen)}
    print(f"{title}, PyTorch {torch.__version__}.")
    for part in parts:
        print("", *measures[part](), sep="\n", flush=True)
    return 0
