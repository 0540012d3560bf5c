"""A run's results as a chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from fusium._errors import Error
from fusium.bench._results import Record, mean_ratio

_BLUE, _PALE, _RED, _GREY = "#1f5fa8", "#cfe0f3", "#c8402f", "#666666"
_TICKS = 0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 50, 100


def draw_chart(record: Record, path: Path) -> None:
    """Gives each family a row, with a bar for its mean and a dot for each case."""
    families = record.families(rated=True)
    if not families:
        raise Error("no case has a peer's time, so there is nothing to draw")
    figure = Figure(figsize=(7.6, 1.1 + 0.23 * len(families)), layout="constrained")
    axes = figure.subplots()
    means = [mean_ratio(members) for members in families.values()]
    dots = [(result.ratio or 1, row) for row, members in enumerate(families.values()) for result in members]
    ratios, rows = zip(*dots, strict=True)
    axes.barh(range(len(means)), [mean - 1 for mean in means], left=1, height=0.7, color=_PALE)
    colors = [_BLUE if ratio >= 1 else _RED for ratio in ratios]
    axes.scatter(ratios, rows, s=16, c=colors, alpha=0.8, linewidths=0, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)

    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in _TICKS])
    axes.set(xlim=(min(0.9, min(ratios) / 1.08), max(2.1, max(ratios) * 1.1)), ylim=(len(means) - 0.4, -0.6))
    axes.set_yticks(range(len(means)), list(families), parse_math=False)
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(means)), [f"{mean:.2f}\N{MULTIPLICATION SIGN}" for mean in means], weight="bold")
    axes.minorticks_off()
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    for part in (axes, right):
        part.tick_params(length=0, labelsize=9)
        part.spines[:].set_visible(False)

    peer = "stock PyTorch" if record.drop_in else "the best peer"
    headline = f"Speed over {peer}: {mean_ratio(record.cases):.2f}\N{MULTIPLICATION SIGN} on {len(dots)} workloads"
    axes.set_title(headline, loc="left", fontsize=11, weight="bold")
    axes.set_xlabel(f"Dots are cases, and bars geometric means.\n{record.title}", fontsize=8, color=_GREY)
    with matplotlib.rc_context({"svg.hashsalt": "fusium"}):  # The same results give the same file.
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
