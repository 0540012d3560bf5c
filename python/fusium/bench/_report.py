"""Results, as a table and as a chart."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure
from rich.table import Table
from rich.text import Text


@dataclass
class Result:
    """What became of one case."""

    name: str
    family: str
    microseconds: dict[str, float] = field(default_factory=dict)
    """By contender, "fusium" and any "baseline" included. Only results that passed their check are timed."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a contender has no time."""
    wrong: bool = False
    """Whether Fusium's result broke the accuracy rule."""

    @property
    def best_peer(self) -> str | None:
        return min(self.microseconds.keys() - {"fusium", "baseline"}, key=self.microseconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The best peer's time over Fusium's."""
        return self.microseconds[self.best_peer] / self.microseconds["fusium"] if self.best_peer else None

    @property
    def cost(self) -> float | None:
        """What the case's options add to the time of its baseline, as a fraction of that."""
        return (
            self.microseconds["fusium"] / self.microseconds["baseline"] - 1 if "baseline" in self.microseconds else None
        )


def table(results: Sequence[Result], title: str) -> Table:
    """Returns a row for each case, and each family's geometric mean."""
    with_peers = any(result.cost is None or result.ratio for result in results)
    rows = Table("case", "Fusium us", *(("best peer", "peer us", "ratio") if with_peers else ()), title=Text(title))
    if any(result.cost is not None for result in results):
        rows.add_column("baseline us", justify="right")
        rows.add_column("cost", justify="right")
    for column in (1, 3, 4) if with_peers else (1,):
        rows.columns[column].justify = "right"
    families = defaultdict(list)
    for result in results:
        families[result.family].append(result)
    for family, members in families.items():
        for result in members:
            times, peer = result.microseconds, result.best_peer
            if "fusium" not in times:
                rows.add_row(Text(result.name), "WRONG" if result.wrong else "skipped", Text(result.left_out["fusium"]))
                continue
            comparison = (peer, f"{times[peer]:.1f}", f"{result.ratio:.2f}") if peer else ("", "", "")
            cost = () if result.cost is None else (f"{times['baseline']:.1f}", f"{result.cost:+.0%}")
            rows.add_row(Text(result.name), f"{times['fusium']:.1f}", *(comparison if with_peers else ()), *cost)
        if ratios := [result.ratio for result in members if result.ratio]:
            mean = f"{statistics.geometric_mean(ratios):.2f}"
            rows.add_row(Text(family), "", f"mean of {len(ratios)}", "", mean, style="bold")
        rows.add_section()
    return rows


def draw_chart(results: Sequence[Result], title: str, path: Path) -> None:
    """Draws a bar for each case that has a ratio."""
    bars = [(result, result.ratio) for result in results if result.ratio]
    figure = Figure(figsize=(8, 1.2 + 0.25 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for family in dict.fromkeys(result.family for result, _ in bars):
        places = [i for i, (result, _) in enumerate(bars) if result.family == family]
        axes.bar_label(axes.barh(places, [bars[i][1] for i in places], label=family), fmt="%.2f", padding=2)
    axes.set_yticks(range(len(bars)), [result.name for result, _ in bars], parse_math=False)
    axes.set(title=title, xlabel="best peer's time / Fusium's time", ylim=(len(bars), -1))
    axes.margins(x=0.08)
    axes.axvline(1, color="black", linewidth=0.8)
    if bars:
        figure.legend(loc="outside right upper")
    figure.savefig(path)
