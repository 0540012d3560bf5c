"""Checks and times each case."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

import fusium
from fusium._cases import Case, read_cases
from fusium._errors import Error
from fusium.bench._attention import Attention
from fusium.bench._attention_training import AttentionTraining
from fusium.bench._report import Result, draw_chart, table
from fusium.bench._timing import input_sets, time_on_cpu, time_on_gpu
from fusium.bench._weighted_backward import weighted_pass
from fusium.bench._workloads import Benchmark, Call, Contender, Inputs

_OPERATIONS: dict[str, Callable[[Case, torch.device], Benchmark]] = {
    "sdpa": lambda case, device: (AttentionTraining if case["backward"] else Attention)(case, device),
    "linear": weighted_pass,
    "conv": weighted_pass,
}
_PEERS = (
    "pytorch",
    "cudnn",
    "flash",
    "efficient",
    "flex",
    "bmm",
    "bmm-folded",
    "inductor",
    "onednn",
    "onnxruntime",
    "openvino",
)
_PEER_SLACK = 10
"""Peers did not promise Fusium's accuracy rule. They only have to compute the same thing."""


class _InaccurateError(Exception):
    pass


def _checked_calls(benchmark: Benchmark, contender: Contender, sets: Sequence[Inputs], slack: float) -> list[Call]:
    calls = [contender(inputs) for inputs in sets]
    error, limit = benchmark.error(sets[0], calls[0]())
    if not error <= slack * limit:
        raise _InaccurateError(f"its error is {error:.1e}, and the limit {slack * limit:.1e}")
    return calls


def _prepare(case: Case, device: torch.device) -> tuple[Benchmark, list[Inputs], list[Call]]:
    """Returns the sets of inputs, and Fusium's call on each."""
    benchmark = case.choice("op", _OPERATIONS)(case, device)
    sets = [benchmark.make_inputs()]
    sets += [benchmark.make_inputs() for _ in range(input_sets(sum(t.nbytes for t in sets[0]), device) - 1)]
    return benchmark, sets, _checked_calls(benchmark, benchmark.fusium, sets, 1)


def _measure(case: Case, device: torch.device, peers: Sequence[str] | None) -> Result:
    result = Result(case.name, case.family)
    try:
        benchmark, sets, calls = _prepare(case, device)
        contenders = {"fusium": calls}
        if (baseline := case.baseline()) is not None:
            contenders["baseline"] = _prepare(baseline, device)[2]
    except (Error, _InaccurateError) as error:
        if isinstance(error, Error) and error.code != "unsupported":
            raise
        result.left_out["fusium"], result.wrong = str(error), isinstance(error, _InaccurateError)
        return result

    for name, contender in benchmark.peers().items():
        if peers is not None and name not in peers:
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                contenders[name] = _checked_calls(benchmark, contender, sets, _PEER_SLACK)
        except Exception as error:  # A peer that is missing or refuses may raise anything.
            result.left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    result.microseconds = (time_on_cpu if device.type == "cpu" else time_on_gpu)(contenders)
    return result


def choose_device(name: str | None) -> tuple[torch.device, str]:
    """Returns the device, by default the first GPU if there is one, and its description."""
    known = fusium.devices()
    name = "cuda:0" if name == "cuda" or (name is None and "cuda:0" in known) else name or "cpu"
    if name not in known:
        raise Error(f"there is no device {name!r}; expected one of {', '.join(known)}")
    if name != "cpu":
        torch.cuda.set_device(name)
    return torch.device(name), known[name]


def run(
    workloads: Path,
    device_name: str | None = None,
    only: Sequence[str] | None = None,
    peers: Sequence[str] | None = None,
    json_path: Path | None = None,
    chart_path: Path | None = None,
) -> int:
    """Prints a table of the cases. Returns 1 if any of Fusium's results was wrong, and otherwise 0."""
    for peer in set(peers or ()) - set(_PEERS):
        raise Error(f"there is no peer {peer!r}; expected some of {', '.join(_PEERS)}")
    cases = read_cases(workloads, only)
    device, title = choose_device(device_name)
    torch.manual_seed(0)

    results = []
    # No refreshing thread: it would take a core from what is being timed.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress, torch.no_grad():
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=escape(case.name), completed=done, refresh=True)
            results.append(_measure(case, device, peers))

    console = Console()
    console.print(table(results, title))
    for peer in _PEERS:
        if missed := [result for result in results if peer in result.left_out]:
            console.print(f"{peer} has no time for {len(missed)} case(s): {missed[0].left_out[peer]}", markup=False)
    if json_path:
        record = {"device": title, "torch": torch.__version__, "cases": [dataclasses.asdict(r) for r in results]}
        json_path.write_text(json.dumps(record, indent=1) + "\n")
    if chart_path:
        draw_chart(results, title, chart_path)
    return int(any(result.wrong for result in results))
