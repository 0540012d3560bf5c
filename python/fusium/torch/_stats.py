"""Counts what the drop-in serves and what it hands back."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from fusium._errors import Error

SERVED: defaultdict[tuple[str, str], int] = defaultdict(int)
"""Not a Counter, which takes three times as long to add to."""
_HANDED_BACK: Counter[str] = Counter()


@dataclass
class Stats:
    """Counts of calls since the process began, or since `reset_stats`."""

    served: Counter[tuple[str, str]]
    """By operation and engine."""
    handed_back: Counter[str]
    """By reason."""


def count_hand_back(reason: Error) -> None:
    """Counts the reason without its sizes, which leaves one of few."""
    _HANDED_BACK[re.sub(r"\b\d+\b", "N", str(reason))] += 1


def stats() -> Stats:
    """Returns a copy of the counts."""
    return Stats(Counter(SERVED), _HANDED_BACK.copy())


def reset_stats() -> None:
    """Sets the counts to zero."""
    SERVED.clear()
    _HANDED_BACK.clear()
