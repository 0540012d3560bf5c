"""What a run of the benchmark found, and its file."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from fusium._errors import Error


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


def mean_ratio(results: Sequence[Result]) -> float:
    """Is geometric."""
    return statistics.geometric_mean(result.ratio for result in results if result.ratio)


@dataclass
class Record:
    """A run's settings and results."""

    device: str
    torch: str
    engine: str = ""
    drop_in: bool = False
    peers: list[str] = field(default_factory=list)
    """Those that were asked for."""
    cases: list[Result] = field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Record":
        """Reads what `save` wrote."""
        try:
            fields = json.loads(path.read_text())
            return Record(**fields | {"cases": [Result(**case) for case in fields["cases"]]})
        except (ValueError, KeyError, TypeError) as error:
            raise Error(f"{path} is not what `fusium bench --json` writes ({error})") from error

    def save(self, path: Path) -> None:
        """An interruption leaves a regular file as it was."""
        text = json.dumps(asdict(self), indent=1) + "\n"
        if path.exists() and not path.is_file():
            path.write_text(text)
            return
        draft = Path(f"{path.resolve()}.part")
        draft.write_text(text)
        draft.replace(path.resolve())

    def continuing(self, earlier: "Record") -> "Record":
        """Returns the earlier record, if its settings are these."""
        if earlier.peers != self.peers:
            raise Error(f"the run to resume had the peers {earlier.peers}; expected {self.peers}")
        if replace(earlier, cases=self.cases) != self:
            raise Error(f"the run to resume was on {earlier.title}; expected {self.title}")
        return earlier

    @property
    def title(self) -> str:
        engine = f", engine {self.engine}" if self.engine else ""
        return f"{self.device}, PyTorch {self.torch}{engine}{', drop-in' if self.drop_in else ''}"

    def families(self, rated: bool = False) -> dict[str, list[Result]]:
        """Returns the results by family; if `rated`, only those that have a ratio."""
        families: dict[str, list[Result]] = {}
        for result in self.cases:
            if result.ratio or not rated:
                families.setdefault(result.family, []).append(result)
        return families
