"""Clocks. Each takes every contender's calls, one for each set of inputs, and returns median microseconds."""

import itertools
import statistics
import time
from collections.abc import Sequence

import torch

from fusium.bench._workloads import Call

_GRAPH_CALLS = 8
_REPLAYS = 7
_ROUNDS = 7
_ROUND_SECONDS = 0.1
_PAUSE_SECONDS = 0.05
"""Lets the last contender's threads stop spinning, or a GPU's power budget recover."""


def input_sets(set_bytes: int, device: torch.device) -> int:
    """Returns how many sets of inputs to rotate over: on a GPU, enough to overflow its L2 twice."""
    if device.type == "cpu":
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(2 + 2 * cache_bytes // max(set_bytes, 1), 256)


def _time_graph(calls: Sequence[Call]) -> float:
    sequence = list(calls) * -(-_GRAPH_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # A result lives until its inputs come round again, so that outputs rotate through memory too.
        results = [None] * len(calls)
        for index, call in enumerate(sequence):
            results[index % len(calls)] = call()
    graph.replay()
    torch.cuda.synchronize()
    time.sleep(_PAUSE_SECONDS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return milliseconds * 1e3 / len(sequence)


def time_on_gpu(contenders: dict[str, list[Call]]) -> dict[str, float]:
    """Replays a CUDA graph of each contender's calls."""
    return {name: _time_graph(calls) for name, calls in contenders.items()}


def time_on_cpu(contenders: dict[str, list[Call]]) -> dict[str, float]:
    """Runs the contenders in alternating rounds, since a CPU's speed drifts."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, calls in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            calls[0]()
            stamps = [time.perf_counter()]
            for call in itertools.cycle(calls):
                call()
                stamps.append(time.perf_counter())
                if stamps[-1] - stamps[0] > _ROUND_SECONDS:
                    break
            samples[name].append(statistics.median(end - start for start, end in itertools.pairwise(stamps)))
    return {name: statistics.median(seconds) * 1e6 for name, seconds in samples.items()}
