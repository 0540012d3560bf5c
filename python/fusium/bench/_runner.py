"""Runs the cases of a workload file, in this process or in several."""

import functools
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

import fusium
from fusium._cases import Case, read_cases
from fusium._errors import Error
from fusium.bench import _turns
from fusium.bench._measure import Contest, measure
from fusium.bench._report import report
from fusium.bench._results import Record, Result

_PEERS = "pytorch cudnn flash efficient flex bmm bmm-folded inductor onednn onnxruntime openvino".split()  # noqa: SIM905


def choose_device(name: str | None) -> tuple[torch.device, str]:
    """Returns the device, by default the first GPU if there is one, and its description."""
    known = fusium.devices()
    name = "cuda:0" if name == "cuda" or (name is None and "cuda:0" in known) else name or "cpu"
    if name not in known:
        raise Error(f"there is no device {name!r}; expected one of {', '.join(known)}")
    if name != "cpu":
        torch.cuda.set_device(name)
    return torch.device(name), known[name]


def _start_worker(turns: _turns.Turns, device: torch.device) -> None:
    logging.getLogger("fusium").disabled = True
    torch.set_num_threads(1)
    _turns.join(turns)
    torch.cuda.set_device(device)
    _turns.take("shared")
    # The libraries load now, in all workers at once, and not while the others wait for one.
    x = torch.ones(1, 8, 8, 8, dtype=torch.float16, device=device)
    torch.conv2d(x @ x, x)
    _turns.take("none")


def _in_workers(cases: Sequence[Case], contest: Contest, jobs: int) -> Iterator[Result]:
    # One process imports for all. It can fork as long as it has not started CUDA, which this variable sees to.
    _turns.CONTEXT.set_forkserver_preload([__name__, "torch._inductor.compile_fx", "torch._inductor.select_algorithm"])
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    pool = ProcessPoolExecutor(jobs, _turns.CONTEXT, _start_worker, (_turns.Turns(jobs), contest.device))
    # Inductor compiles twenty candidates for a linear layer, so those start first.
    ordered = sorted(cases, key=lambda case: case.get("op") != "linear")
    try:
        for future in as_completed([pool.submit(measure, case, contest) for case in ordered]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def run(
    workloads: Path,
    only: Sequence[str] | None,
    device: str | None,
    peers: Sequence[str] | None,
    engine: str,
    drop_in: bool,
    jobs: int,
    json: Path | None,
    resume: bool,
    markdown: Path | None,
    chart: Path | None,
) -> int:
    """Is `fusium bench`. Returns 1 if any of Fusium's results was wrong, and otherwise 0."""
    for peer in set(peers or ()) - set(_PEERS):
        raise Error(f"there is no peer {peer!r}; expected some of {', '.join(_PEERS)}")
    cases = read_cases(workloads, only)
    chosen, title = choose_device(device)
    if jobs < 1 or (jobs > 1 and chosen.type == "cpu"):
        raise Error(f"--jobs is {jobs}; expected at least 1, and only 1 on the CPU, whose cores are being timed")
    if resume and not json:
        raise Error("--resume needs the --json file of the run to go on with")
    contest = Contest(chosen, _PEERS if peers is None else peers, engine, drop_in)
    record = Record(title, str(torch.__version__), engine, drop_in, sorted(contest.peers))
    if resume and json and json.exists():
        record = record.continuing(Record.load(json))

    places = {case.name: place for place, case in enumerate(cases)}
    todo = [case for case in cases if case.name not in {result.name for result in record.cases}]
    results = _in_workers(todo, contest, jobs) if jobs > 1 else map(functools.partial(measure, contest=contest), todo)
    start = time.monotonic()
    for done, result in enumerate(results, 1):
        record.cases = sorted([*record.cases, result], key=lambda result: places.get(result.name, -1))
        if json:
            record.save(json)
        ratio = f": {result.ratio:.2f}" if result.ratio else ""
        print(f"[{done}/{len(todo)}, {time.monotonic() - start:.0f} s] {result.name}{ratio}", file=sys.stderr)
    return report(record, markdown, chart)
