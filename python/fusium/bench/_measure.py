"""Checks and times one case."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import fusium.torch
from fusium import _native
from fusium._case_graphs import launches_of
from fusium._cases import Case
from fusium._errors import Error
from fusium._kernels import Gpu
from fusium.bench import _turns
from fusium.bench._attention import Attention
from fusium.bench._attention_training import AttentionTraining
from fusium.bench._results import Result
from fusium.bench._timing import Entrant, Setting, input_sets, time_on_cpu, time_on_gpu
from fusium.bench._weighted_backward import weighted_pass
from fusium.bench._workloads import Benchmark, Contender

_OPERATIONS: dict[str, Callable[[Case, torch.device], Benchmark]] = {
    "sdpa": lambda case, device: (AttentionTraining if case["backward"] else Attention)(case, device),
    "linear": weighted_pass,
    "conv": weighted_pass,
}
_COMPILED = {"flex", "inductor"}
_PEER_SLACK = 10
"""Peers did not promise Fusium's accuracy rule. They only have to compute the same thing."""


class Contest(NamedTuple):
    """Who runs the cases, and where."""

    device: torch.device
    peers: Sequence[str]
    engine: str = ""
    drop_in: bool = False


class _InaccurateError(Exception):
    pass


class _Trial:
    """A case with its sets of inputs, and the check of a result."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.benchmark = case.choice("op", _OPERATIONS)(case, device)
        self.sets = [self.benchmark.make_inputs()]
        count = input_sets(sum(tensor.nbytes for tensor in self.sets[0]), device)
        self.sets += [self.benchmark.make_inputs() for _ in range(count - 1)]
        self._check = self.benchmark.checker(self.sets[0])

    def enter(self, contender: Contender, slack: float, setting: Setting = contextlib.nullcontext) -> Entrant:
        """Raises unless the contender's result is right."""
        entrant = Entrant([contender(inputs) for inputs in self.sets], setting)
        with entrant.setting():
            output = entrant.calls[0]()
        error, limit = self._check(output)
        if not error <= slack * limit:
            raise _InaccurateError(f"its error is {error:.1e}, and the limit {slack * limit:.1e}")
        return entrant


def _enter_fusium(case: Case, contest: Contest) -> tuple[_Trial, dict[str, Entrant]]:
    """Returns Fusium's calls, and those for any baseline."""
    torch.manual_seed(0)
    trial = _Trial(case, contest.device)
    if contest.drop_in:
        served = functools.partial(fusium.torch.enabled, strict=True, force=True)
        return trial, {"fusium": trial.enter(trial.benchmark.stock, 1, served)}
    trials = {"fusium": trial}
    if (baseline := case.baseline()) is not None:
        trials["baseline"] = _Trial(baseline, contest.device)
    return trial, {name: one.enter(one.benchmark.fusium, 1) for name, one in trials.items()}


def _prepare(case: Case, contest: Contest) -> tuple[_Trial, dict[str, Entrant], dict[str, Contender]]:
    """Does the slow things that need not have the GPU alone. Returns Fusium's entrants, and the peers."""
    if contest.device.type == "cuda" and not contest.engine:
        gpu = Gpu.named(str(contest.device))
        for launch in launches_of(case, gpu, [not contest.drop_in]):
            _native.compile(launch.source, gpu.arch)
    _turns.take("shared")
    try:
        trial, entrants = _enter_fusium(case, contest)
    except torch.OutOfMemoryError:
        _turns.take("alone")
        trial, entrants = _enter_fusium(case, contest)
    offered = {"pytorch": trial.benchmark.stock} if contest.drop_in else trial.benchmark.peers()
    peers = {name: peer for name, peer in offered.items() if name in contest.peers}
    if _turns.is_worker():
        # A first call loads libraries and makes plans. For a convolution it would also tune, so that has to wait.
        for name in () if case["op"] == "conv" else peers.keys() - _COMPILED:
            with contextlib.suppress(Exception):  # It fails again when it is entered, unless it only lacked memory.
                peers[name](trial.sets[0])()
    return trial, entrants, peers


def _time(trial: _Trial, entrants: dict[str, Entrant], peers: dict[str, Contender], result: Result) -> None:
    """A GPU has only one peer in memory at a time. One that compiles goes first, so that the rest is a single turn."""
    on_gpu, times = trial.sets[0][0].is_cuda, result.microseconds
    for name in sorted(peers, key=lambda name: name not in _COMPILED):
        try:
            if name not in _COMPILED:
                _turns.take("alone")
            entrants[name] = trial.enter(peers[name], _PEER_SLACK)
            if on_gpu:
                times[name] = time_on_gpu(entrants.pop(name), min(times.values(), default=None))
        except Exception as error:  # A peer that is missing or refuses may raise anything.
            result.left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    times |= {name: time_on_gpu(entrant) for name, entrant in entrants.items()} if on_gpu else time_on_cpu(entrants)


def measure(case: Case, contest: Contest) -> Result:
    """Returns the time of each contender whose result is right."""
    result = Result(case.name, case.family)
    try:
        with torch.no_grad(), fusium.engines(contest.engine), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _time(*_prepare(case, contest), result)
    except (Error, _InaccurateError) as error:
        if isinstance(error, Error) and error.code != "unsupported":
            raise
        result.left_out["fusium"], result.wrong = str(error), isinstance(error, _InaccurateError)
    finally:
        _turns.take("none")
    return result
