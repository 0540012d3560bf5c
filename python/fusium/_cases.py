"""Workload files: one case a line, in JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fusium._errors import Error


@dataclass(frozen=True)
class Case:
    """One line of a workload file."""

    name: str
    family: str
    fields: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        if key not in self.fields:
            raise Error(f"case {self.name!r} has no field {key!r}")
        return self.fields[key]

    def get(self, key: str) -> Any:
        """Returns a field that may be left out, or None."""
        return self.fields.get(key)

    def baseline(self) -> "Case | None":
        """Returns the case with the changes that its field `baseline` lists, if it has that."""
        changes = self.get("baseline")
        if changes is not None and not isinstance(changes, dict):
            raise Error(f"the baseline of case {self.name!r} is {changes!r}; expected an object of fields to change")
        return None if changes is None else Case(self.name, self.family, self.fields | changes)

    def choice(self, key: str, choices: dict[str, Any]) -> Any:
        """Returns what the field's value stands for."""
        if self[key] not in choices:
            raise Error(f"{key} is {self[key]!r}; expected one of {', '.join(choices)}", "unsupported")
        return choices[self[key]]


def read_cases(path: Path, patterns: Sequence[str] | None) -> list[Case]:
    """Returns the cases whose name or family matches a pattern; all of them if there are no patterns."""
    cases = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            cases.append(Case(fields["name"], fields.get("family", "other"), fields))
        except (ValueError, KeyError, TypeError) as error:
            raise Error(f"{path}, line {number}: expected a JSON object with a name ({error})") from error
        if not all(isinstance(word, str) for word in (cases[-1].name, cases[-1].family)):
            raise Error(f"{path}, line {number}: expected strings as the name and the family")
    chosen = [c for c in cases if not patterns or any(fnmatchcase(n, p) for p in patterns for n in (c.name, c.family))]
    if not chosen:
        raise Error(f"{path} has no case" + (f" that matches {' or '.join(patterns)}" if patterns else ""))
    return chosen
