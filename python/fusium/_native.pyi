from collections.abc import Sequence
from typing import Any

from fusium._arrays import Host

def sdpa(
    host: Host,
    q: Any,
    k: Any,
    v: Any,
    causal: int,
    scale: float | None,
    invert_scale: bool,
    return_lse: bool,
    out: Any,
) -> list[Any]: ...
def devices() -> list[tuple[str, str]]: ...
def exchange_engine_choice(
    engine: str, prefer: Sequence[str], disable: Sequence[str], /
) -> tuple[str, list[str], list[str]]: ...
def add_compiler_folders(folders: Sequence[str], /) -> None: ...
