"""A run's results as tables, for the terminal and in Markdown."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fusium.bench._results import Record, Result, mean_ratio

Row = dict[str, str]
"""Cells by heading."""
_HEADINGS = (
    "Family",
    "Case",
    "Fusium, µs",
    "Best peer",
    "Peer, µs",
    "Ratio",
    "Baseline, µs",
    "Cost",
    "Cases",
    "Mean",
    "Lowest",
    "Lowest case",
)
_WORDS = "Family", "Case", "Best peer", "Lowest case"


def _case_row(result: Result) -> Row:
    times, peer = result.microseconds, result.best_peer
    if "fusium" not in times:
        return {"Case": result.name, "Fusium, µs": "WRONG" if result.wrong else "skipped"}
    row = {"Case": result.name, "Fusium, µs": f"{times['fusium']:.1f}"}
    if peer:
        row |= {"Best peer": peer, "Peer, µs": f"{times[peer]:.1f}", "Ratio": f"{result.ratio:.2f}"}
    if result.cost is not None:
        row |= {"Baseline, µs": f"{times['baseline']:.1f}", "Cost": f"{result.cost:+.0%}"}
    return row


def _family_row(family: str, members: Sequence[Result]) -> Row:
    lowest = min(members, key=lambda result: result.ratio or 0)
    row = {"Family": family, "Cases": str(len(members)), "Mean": f"{mean_ratio(members):.2f}"}
    return row | {"Lowest": f"{lowest.ratio:.2f}", "Lowest case": lowest.name}


def _tables(record: Record) -> list[list[Row]]:
    """Returns a row for each case and then, if there are ratios, one for each family and one for all."""
    cases = [_case_row(result) for members in record.families().values() for result in members]
    rated = [result for result in record.cases if result.ratio]
    if not rated:
        return [cases]
    families = [_family_row(*family) for family in record.families(rated=True).items()]
    return [cases, [*families, _family_row("all", rated)]]


def _headings(rows: Sequence[Row]) -> list[str]:
    return [heading for heading in _HEADINGS if any(heading in row for row in rows)]


def _for_terminal(rows: Sequence[Row]) -> Table:
    headings = _headings(rows)
    table = Table(*(Column(heading, justify="left" if heading in _WORDS else "right") for heading in headings))
    for row in rows:
        table.add_row(*(Text(row.get(heading, "")) for heading in headings))
    return table


def _in_markdown(rows: Sequence[Row]) -> str:
    headings = _headings(rows)
    rules = ["---" if heading in _WORDS else "---:" for heading in headings]
    lines = [headings, rules, *([row.get(heading, "") for heading in headings] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _omissions(record: Record) -> list[str]:
    """Returns each of Fusium's, and a line for each peer."""
    lines = [f"{result.name}: {result.left_out['fusium']}" for result in record.cases if "fusium" in result.left_out]
    for peer in sorted({name for result in record.cases for name in result.left_out} - {"fusium"}):
        missed = [result for result in record.cases if peer in result.left_out]
        lines.append(f"{peer} has no time for {len(missed)} case(s); {missed[0].name}: {missed[0].left_out[peer]}")
    return lines


def report(record: Record, markdown: Path | None, chart: Path | None) -> int:
    """Prints the tables, and writes the files. Returns 1 if any of Fusium's results was wrong, and otherwise 0."""
    tables = _tables(record)
    print(*_omissions(record), record.title, sep="\n")
    Console().print(*map(_for_terminal, tables))
    if markdown:
        markdown.write_text("\n".join([f"{record.title}.\n", *map(_in_markdown, reversed(tables))]), encoding="utf-8")
    if chart:
        from fusium.bench._chart import draw_chart  # noqa: PLC0415 (Matplotlib takes seconds to import)

        draw_chart(record, chart)
    return int(any(result.wrong for result in record.cases))


def run(json: Path, markdown: Path | None, chart: Path | None) -> int:
    """Is `fusium bench-report`."""
    return report(Record.load(json), markdown, chart)
