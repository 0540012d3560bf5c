"""The `fusium` command."""

import argparse
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusium import _commands, _native
from fusium._errors import Error

_CASES = """A workload file has one case a line, like these two. In Fusium's sources,
bench/workloads/README.md lists all the fields.

  {"name": "mlp", "op": "linear", "dtype": "bf16", "m": 512, "n": 3072, "k": 768, "bias": true, "post": ["gelu"]}
  {"name": "prefill", "op": "sdpa", "dtype": "bf16", "layout": "bshd", "mask": "causal", "backward": false, \
"batch": 1, "heads": 32, "kv_heads": 8, "q_len": 4096, "kv_len": 4096, "head_dim": 128, "v_dim": 128}"""
_CACHE = "The cache is the folder $FUSIUM_CACHE_DIR, or else $XDG_CACHE_HOME/fusium or ~/.cache/fusium."
_GPUS = (
    f"cuda:N; or a GPU that need not be here: {', '.join(_native.known_gpus())}, or what `fusium info` prints for it"
)


def _add(commands: Any, name: str, run: Callable[..., int], summary: str, text: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=textwrap.fill(text, 78), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(run=run)
    return parser


def _take_cases(parser: argparse.ArgumentParser, device: str, files: str | None = None) -> None:
    parser.epilog = _CASES
    parser.add_argument("workloads", type=Path, nargs=files, help="a file with one case a line, in JSON")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="cases or families; wildcards are allowed")
    parser.add_argument("--device", help=f"{device} (default: the first GPU if there is one)")


def _take_reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the tables to FILE")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios into FILE (.png, .svg or .pdf)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusium", description="Fused operations for CPUs and NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=f"Fusium {_native.VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    text = "Shows the devices and their engines, the compiler of GPU kernels, and the cache. Says what is missing."
    _add(commands, "info", _commands.info, "show the devices, engines, compiler and cache", text)

    text = (
        "Shows which engines accept each step of a case, and why the others refuse. The first that accepts runs it. "
        "For a GPU it also lists the kernels. Nothing is compiled or run."
    )
    _take_cases(_add(commands, "explain", _commands.explain, "say how workloads would run", text), f"cpu; {_GPUS}")

    text = (
        "Compiles the GPU kernels that the cases need, so that no first call has to. It needs NVRTC, but no GPU. "
        f"{_CACHE} A copy of it serves any machine with such a GPU and the same versions of Fusium and NVRTC."
    )
    precompile = _add(commands, "precompile", _commands.precompile, "fill the kernel cache from workloads", text)
    _take_cases(precompile, _GPUS, "+")
    precompile.add_argument("-j", "--jobs", type=int, metavar="N", help="kernels at a time (default: one a core)")

    text = "Checks and times each case of a workload file on Fusium and on each installed peer."
    bench = _add(commands, "bench", _commands.benchmark("_runner"), "time workloads beside the peers", text)
    _take_cases(bench, "cpu, cuda or cuda:N")
    bench.add_argument("--peers", nargs="*", metavar="PEER", help="the peers to run (default: all)")
    bench.add_argument("--engine", default="", help="use only this engine of Fusium's, such as sm80")
    text = "time PyTorch's own calls, with plain weights, with and without fusium.torch.enable"
    bench.add_argument("--drop-in", action="store_true", help=text)
    text = "on a GPU, prepare N cases at a time; each is still tuned and timed alone"
    bench.add_argument("-j", "--jobs", type=int, default=1, metavar="N", help=text)
    bench.add_argument("--json", type=Path, metavar="FILE", help="write every time to FILE, after each case")
    bench.add_argument("--resume", action="store_true", help="keep the cases that the --json file has")
    _take_reports(bench)

    text = "Prints the tables of an earlier `fusium bench`, and writes its Markdown and its chart."
    again = _add(commands, "bench-report", _commands.benchmark("_report"), "show saved times", text)
    again.add_argument("json", type=Path, metavar="FILE", help="what `fusium bench --json` wrote")
    _take_reports(again)

    text = "Checks and times whole models with random weights, on stock PyTorch and under fusium.torch.enable."
    models = _add(
        commands, "bench-models", _commands.benchmark("_models"), "time whole models beside stock PyTorch", text
    )
    names = "vit, bert, mistral, resnet, efficientnet, convnext or bert-short (default: all)"
    models.add_argument("models", nargs="*", metavar="MODEL", help=names)
    models.add_argument("--modes", nargs="+", default=["eager"], help="eager (the default), compiled or train")
    models.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU if there is one)")
    models.add_argument("--json", type=Path, metavar="FILE", help="write every time to FILE")
    models.add_argument("--profile", action="store_true", help="list each side's ten longest kernels")
    models.add_argument("--check", action="store_true", help="only check the results, which also fills the caches")

    text = (
        "Prints what a GPU's work costs the host: small calls beside PyTorch's, calls of new sizes, compiling a sample "
        "of the workloads' kernels, and the start of ResNet-50 with an empty and a warm cache. Your cache is kept."
    )
    host = _add(commands, "bench-host", _commands.benchmark("_host_costs"), "time a GPU's calls and cold start", text)
    host.add_argument("workloads", type=Path, help="a file with one case a line, in JSON")
    parts = "calls", "sizes", "compile", "start"
    host.add_argument("--only", nargs="+", choices=parts, default=parts, dest="parts", help="the parts to run")
    host.add_argument("--device", help="cuda or cuda:N (default: the first GPU)")

    text = (
        "Prints a Markdown table of Fusium's errors beside PyTorch's, for each operation and type, on random data and "
        "on the activations of GPT-2 and ResNet-50, which it downloads."
    )
    accuracy = _add(
        commands, "bench-accuracy", _commands.benchmark("_accuracy"), "measure errors beside PyTorch's", text
    )
    devices = "cpu, cuda or cuda:N; several give more columns (default: the first GPU if there is one)"
    accuracy.add_argument("--device", nargs="+", default=[None], dest="device_names", metavar="DEVICE", help=devices)
    accuracy.add_argument("--save", type=Path, metavar="FILE", help="write the activations to FILE")
    accuracy.add_argument("--load", type=Path, metavar="FILE", help="read them from FILE, and download nothing")

    cache = commands.add_parser("cache", help="manage the kernel cache", description=_CACHE)
    text = f"Deletes the compiled kernels, and no other file. They are compiled again when they are needed. {_CACHE}"
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    _add(actions, "clear", _commands.clear_cache, "delete the compiled kernels", text)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    arguments = vars(_parser().parse_args(words))
    try:
        status: int = arguments.pop("run")(**arguments)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Error, OSError) as error:
        print(f"fusium: {error}", file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main())
