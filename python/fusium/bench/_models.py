"""Checks and times whole models, on stock PyTorch and under the drop-in."""

import contextlib
import copy
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from json import dumps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fusium.torch
from fusium._errors import Error
from fusium.bench._model_zoo import MODELS
from fusium.bench._runner import choose_device
from fusium.bench._workloads import relative_error

MODES = "eager", "compiled", "train"
_ROUNDS = 3
_ROUND_SECONDS = 0.2
_ERROR_FACTOR, _ERROR_FLOOR, _TF32_FLOOR = 3, 1e-4, 2e-3
"""Fusium's error may be so many times stock PyTorch's, or so much. Stock need not use TF32 where it is allowed."""

Step = Callable[[], list[Tensor]]


@dataclasses.dataclass
class _Side:
    """What was measured of stock PyTorch, or of Fusium."""

    error: float = 0
    error_floor: float = _ERROR_FLOOR
    milliseconds: list[float] = dataclasses.field(default_factory=list)
    profile: list[tuple[float, int, str]] = dataclasses.field(default_factory=list)


def _cast(model: nn.Module, inputs: Sequence[Tensor], dtype: torch.dtype) -> tuple[nn.Module, list[Tensor]]:
    return model.to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in inputs]


def _step(model: nn.Module, inputs: Sequence[Tensor], mode: str) -> Step:
    """Returns the call to time, whose results are the output or the gradients."""
    if mode != "train":
        forward: Any = torch.compile(model.eval()) if mode == "compiled" else model.eval()
        return torch.no_grad()(lambda: [forward(*inputs)])
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0)  # Every step does the same work.

    def train() -> list[Tensor]:
        optimizer.zero_grad()
        model(*inputs).float().sin().mean().backward()
        optimizer.step()
        return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]

    return train


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def _reference(model: nn.Module, inputs: Sequence[Tensor], mode: str, dtype: torch.dtype) -> Tensor:
    """Runs stock PyTorch in f32 without TF32, or in f64 where that is what is being timed on a CPU."""
    finer = torch.float64 if dtype == torch.float32 and inputs[0].is_cpu else torch.float32
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return _flat(_step(*_cast(copy.deepcopy(model), inputs, finer), "train" if mode == "train" else "eager")())


def _times(step: Step, device: torch.device, seconds: float) -> Iterator[float]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        step()
        synchronize()
        yield (time.perf_counter() - start) * 1e3


def _profile(step: Step, device: torch.device) -> list[tuple[float, int, str]]:
    """Returns the milliseconds, calls and names of the ten kernels, or on a CPU operators, that take longest."""
    on_gpu = device.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profiler:
        step()
        torch.get_device_module(device).synchronize()
    events = profiler.key_averages()
    rows = [((e.self_device_time_total if on_gpu else e.self_cpu_time_total) / 1e3, e.count, e.key) for e in events]
    return sorted(rows, reverse=True)[:10]


def _measure(name: str, mode: str, device: torch.device, timed: bool, profiled: bool) -> dict[str, _Side]:
    build, dtype, gpu_size, cpu_size = MODELS[name]
    torch.manual_seed(0)
    with device:
        model, inputs = _cast(*build(cpu_size if device.type == "cpu" else gpu_size), dtype)
    exact = _reference(model, inputs, mode, dtype)
    step = _step(model, inputs, mode)
    sides = {"stock": _Side(), "fusium": _Side()}
    if device.type == "cuda" and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        sides["fusium"].error_floor = _TF32_FLOOR
    # The sides take turns, since a machine's speed drifts. Compiled code would be compiled again for each turn.
    turns = _ROUNDS if timed and mode != "compiled" else 1
    for turn in range(turns):
        for label, side in sides.items():
            with fusium.torch.enabled(strict=True, force=True) if label == "fusium" else contextlib.nullcontext():
                if turn == 0:
                    side.error = relative_error(_flat(step()), exact)
                for _ in range(_ROUNDS // turns if timed else 0):
                    side.milliseconds += _times(step, device, _ROUND_SECONDS)
                if profiled and turn == turns - 1:
                    side.profile = _profile(step, device)
    return sides


def _report(name: str, mode: str, sides: dict[str, _Side]) -> dict[str, Any]:
    """Prints a line, and any profiles."""
    stock, ours = sides.values()
    right = ours.error <= max(_ERROR_FACTOR * stock.error, ours.error_floor)
    record: dict[str, Any] = {"model": name, "mode": mode, "right": right}
    line = f"{name:13}{mode:10}"
    if ours.milliseconds:
        before, after = statistics.median(stock.milliseconds), statistics.median(ours.milliseconds)
        record["ratio"] = before / after
        line += f"stock {before:8.2f} ms   fusium {after:8.2f} ms   {before / after:5.2f}x   "
    print(f"{line}error {ours.error:.1e} (stock {stock.error:.1e}){'' if right else '   WRONG'}", flush=True)
    for label, side in sides.items():
        record[label] = dataclasses.asdict(side)
        for milliseconds, calls, kernel in side.profile:
            print(f"  {label:7}{milliseconds:9.3f} ms {calls:5} x  {kernel[:120]}", flush=True)
    return record


def run(
    models: Sequence[str], modes: Sequence[str], device: str | None, json: Path | None, profile: bool, check: bool
) -> int:
    """Is `fusium bench-models`. Returns 1 if any of Fusium's results was wrong, and otherwise 0."""
    for what, names, known in (("model", models, MODELS), ("mode", modes, MODES)):
        for name in set(names) - set(known):
            raise Error(f"there is no {what} {name!r}; expected some of {', '.join(known)}")
    chosen, title = choose_device(device)
    records = []
    for name in models or MODELS:
        for mode in modes:
            records.append(_report(name, mode, _measure(name, mode, chosen, not check, profile)))
            if json:
                whole = {"device": title, "torch": torch.__version__, "models": records}
                json.write_text(dumps(whole, indent=1) + "\n")
    return int(not all(record["right"] for record in records))
