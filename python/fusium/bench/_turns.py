"""How the processes of `fusium bench --jobs` share one GPU: together while they prepare, and alone while they time."""

import contextlib
import logging
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

Use = Literal["none", "shared", "alone"]
CONTEXT = multiprocessing.get_context("forkserver")
_SHARED_MEMORY = 0.8
"""The part of the GPU's memory that is divided among those who share it."""


class Turns:
    """A readers-writer lock that lets its readers in by groups, since a group takes no longer than its slowest."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self._changed = CONTEXT.Condition()
        self._active = {use: CONTEXT.RawValue("i") for use in ("shared", "alone")}
        self._waiting = {use: CONTEXT.RawValue("i") for use in ("shared", "alone")}
        self.use: Use = "none"

    def change(self, use: Use) -> None:
        """Gives up this process's turn, and waits for one of the new kind."""
        with self._changed:
            if self.use != "none":
                self._active[self.use].value -= 1
            self.use = "none"
            self._changed.notify_all()
            if use != "none":
                self._waiting[use].value += 1
                self._changed.wait_for(lambda: self._is_free_for(use))
                self._waiting[use].value -= 1
                self._active[use].value += 1
                self._changed.notify_all()
            self.use = use

    def _is_free_for(self, use: Use) -> bool:
        sharing, group_is_full = self._active["shared"].value > 0, 4 * self._waiting["shared"].value >= self.jobs
        if self._active["alone"].value:
            return False
        if use == "shared":
            return sharing or group_is_full or not self._waiting["alone"].value
        return not sharing and not group_is_full


_turns: list[Turns] = []
"""Empty, except in a worker."""


def is_worker() -> bool:
    """Says whether this process shares its GPU."""
    return bool(_turns)


def take(use: Use) -> None:
    """Waits until the GPU may be used so. Does nothing in a process that has it to itself."""
    for turns in _turns:
        if use == turns.use:
            return
        try:
            if turns.use != "none":
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        finally:
            turns.change(use)
        if use != "none":
            torch.cuda.set_per_process_memory_fraction(1.0 if use == "alone" else _SHARED_MEMORY / turns.jobs)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    before = _turns[0].use
    take("alone")
    try:
        yield
    finally:
        take(before)


def join(turns: Turns) -> None:
    """Makes this process a worker, whose autotuner waits for its turn too."""
    from torch._inductor import config, select_algorithm  # noqa: PLC0415 (Inductor takes seconds to import)
    from torch._inductor.runtime.benchmarking import benchmarker  # noqa: PLC0415

    _turns.append(turns)
    config.compile_threads = 1  # The other cores have workers of their own.
    tuners = (select_algorithm.AlgorithmSelectorCache, "benchmark_in_current_process"), (benchmarker, "benchmark_gpu")
    for owner, name in tuners:
        setattr(owner, name, _alone()(getattr(owner, name)))


def compiled(function: Callable[..., Any], mode: str = "default") -> Callable[..., Any]:
    """Is torch.compile for one shape. Others have the GPU while it compiles; its first run, which tunes, is alone."""
    torch.compiler.reset()
    logging.getLogger(
        "torch._inductor.select_algorithm"
    ).disabled = True  # It reports each candidate that does not fit.
    torch._dynamo.callback.on_compile_start(lambda _: take("none"))
    torch._dynamo.callback.on_compile_end(lambda _: take("alone"))
    quiet = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}
    return torch.compile(function, dynamic=False, options=torch._inductor.list_mode_options(mode) | quiet)
