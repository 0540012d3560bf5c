"""The one exception that Fusium raises."""

from typing import Literal

Code = Literal["invalid_argument", "unsupported", "device", "out_of_memory"]


class Error(RuntimeError):
    """A call failed. `code` says in what way, and the message names the cause."""

    def __init__(self, message: str, code: Code = "invalid_argument") -> None:
        super().__init__(message)
        self.code = code
