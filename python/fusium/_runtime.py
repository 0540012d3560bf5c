"""Devices, the choice of engines, and where the kernel compiler is."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fusium import _native

# Where NVIDIA's wheels, which PyTorch depends on, put libnvrtc for CUDA 13 and for CUDA 12.
_native.add_compiler_folders(
    [
        str(folder)
        for root in sys.path
        for package in ("cu13", "cuda_nvrtc")
        if root and (folder := Path(root, "nvidia", package, "lib")).is_dir()
    ]
)


def announce_compilation() -> None:
    """The native module calls this before the first kernel that the process has to compile."""
    logging.getLogger("fusium").warning(
        "Fusium is compiling GPU kernels, which takes a second or two for each. They are kept in %s for later runs; "
        "`fusium precompile` makes them ahead of time.",
        _native.cache_folder() or "$FUSIUM_CACHE_DIR, if that is set,",
    )


def devices() -> dict[str, str]:
    """Returns each device's name, such as "cpu" or "cuda:0", with a description."""
    return dict(_native.devices())


@contextmanager
def engines(only: str = "", *, prefer: Sequence[str] = (), disable: Sequence[str] = ()) -> Iterator[None]:
    """Inside the block, on every thread, uses `only` one engine, tries some first, or never tries some."""
    before = _native.exchange_engine_choice(only, prefer, disable)
    try:
        yield
    finally:
        _native.exchange_engine_choice(*before)
