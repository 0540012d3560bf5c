"""Times Fusium beside its peers. docs/performance.md gives the method."""

from fusium.bench._runner import run

__all__ = ["run"]
