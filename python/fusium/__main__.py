"""The `fusium` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fusium._errors import Error


def _bench(arguments: argparse.Namespace) -> int:
    try:
        from fusium.bench import run  # noqa: PLC0415 (it needs the optional packages)
    except ModuleNotFoundError as error:
        raise Error(f"bench needs {error.name}; install fusium[bench]", "unsupported") from error
    return run(arguments.workloads, arguments.device, arguments.only, arguments.peers, arguments.json, arguments.chart)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusium", description="Fused operations for CPUs and NVIDIA GPUs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench = commands.add_parser(
        "bench",
        help="time workloads beside the peers",
        description="Checks and times each case of a workload file on Fusium and on each installed peer.",
    )
    bench.add_argument("workloads", type=Path, help="a file with one case a line, in JSON")
    bench.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU if there is one)")
    bench.add_argument("--only", nargs="+", metavar="NAME", help="cases or families; wildcards are allowed")
    bench.add_argument("--peers", nargs="*", metavar="PEER", help="the peers to run (default: all)")
    bench.add_argument("--json", type=Path, metavar="FILE", help="write every time to FILE")
    bench.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios into FILE (.png, .svg or .pdf)")
    bench.set_defaults(command=_bench)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    arguments = _parser().parse_args(words)
    try:
        status: int = arguments.command(arguments)
    except (Error, OSError) as error:
        print(f"fusium: {error}", file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main())
