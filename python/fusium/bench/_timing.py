"""Clocks, which return the median microseconds of a call."""

import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from fusium.bench import _turns
from fusium.bench._workloads import Call

_GRAPH_CALLS = 8
_REPLAYS = 7
_FAR_BEHIND = 2
_UPLOAD_SECONDS = 0.002
"""What the first replay of a graph may take more than the others."""
_ROUNDS = 7
_ROUND_SECONDS = 0.1
_PAUSE_SECONDS = 0.05
"""Lets the last contender's threads stop spinning, or a GPU's power budget recover."""

Setting = Callable[[], AbstractContextManager[object]]


class Entrant(NamedTuple):
    """A contender's call for each set of inputs, and the context in which to make them."""

    calls: list[Call]
    setting: Setting


def input_sets(set_bytes: int, device: torch.device) -> int:
    """Returns how many sets of inputs to rotate over: on a GPU, enough to overflow its L2 twice."""
    if device.type == "cpu":
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(2 + 2 * cache_bytes // max(set_bytes, 1), 256)


def _replay(graph: torch.cuda.CUDAGraph, times: int) -> float:
    """Returns the median, in seconds."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: float = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return milliseconds / 1e3


def time_on_gpu(entrant: Entrant, to_beat: float | None = None) -> float:
    """Replays a CUDA graph of the calls. One replay is enough for a peer that is far behind the time `to_beat`."""
    _turns.take("alone")
    calls = entrant.calls
    sequence = calls * -(-_GRAPH_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    with entrant.setting(), torch.cuda.graph(graph):
        # A result lives until its inputs come round again, so that outputs rotate through memory too.
        results = [None] * len(calls)
        for index, call in enumerate(sequence):
            results[index % len(calls)] = call()
    seconds = _replay(graph, 1)
    if to_beat is None or seconds < _FAR_BEHIND * to_beat / 1e6 * len(sequence) + _UPLOAD_SECONDS:
        time.sleep(_PAUSE_SECONDS)
        seconds = _replay(graph, _REPLAYS)
    return seconds * 1e6 / len(sequence)


def _round(calls: list[Call]) -> float:
    calls[0]()
    stamps = [time.perf_counter()]
    for call in itertools.cycle(calls):
        call()
        stamps.append(time.perf_counter())
        if stamps[-1] - stamps[0] > _ROUND_SECONDS:
            break
    return statistics.median(end - start for start, end in itertools.pairwise(stamps))


def time_on_cpu(entrants: dict[str, Entrant]) -> dict[str, float]:
    """Runs the contenders in alternating rounds, since a CPU's speed drifts."""
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(_ROUNDS):
        for name, (calls, setting) in entrants.items():
            with setting():
                time.sleep(_PAUSE_SECONDS)
                samples[name].append(_round(calls))
    return {name: statistics.median(seconds) * 1e6 for name, seconds in samples.items()}
