"""Reads which keys a query sees out of the nested functions that transformers describes a mask by."""

from collections.abc import Callable
from typing import Any

from transformers import masking_utils

Rules = dict[str, Any]
"""Any of "causal", "left" (how many earlier keys are seen), "right", "sequences" (each token's) and "relative"."""

_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_RELATIVE = "remap_positions_for_packed_sequence.<locals>.inner_mask"
"""Newer versions count positions from the start of each packed sequence, which changes no distance."""


def rules_of(function: Callable[..., Any]) -> Rules | None:
    """Returns None unless the function is wholly understood."""
    rules = _rules_of(function)
    return None if rules is None or (rules.pop("relative", False) and "sequences" not in rules) else rules


def _rules_of(function: Callable[..., Any]) -> Rules | None:
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    if getattr(function, "__module__", None) != masking_utils.__name__ or not function.__closure__:
        return None
    code = function.__code__
    held = {name: cell.cell_contents for name, cell in zip(code.co_freevars, function.__closure__, strict=True)}
    if code is _WINDOW:
        return {"left": held["sliding_window"] - 1}
    if code is _TWO_SIDED_WINDOW:
        return {"left": held["sliding_window"], "right": held["sliding_window"]}
    if code is _PACKED:
        return {"sequences": held["packed_sequence_mask"]}
    if code is _AND:
        return _joined([_rules_of(part) for part in held["mask_functions"]])
    if function.__qualname__ == _RELATIVE:
        return _joined([_rules_of(held["mask_function"]), {"relative": True}])
    return None


def _joined(parts: list[Rules | None]) -> Rules | None:
    rules: Rules = {}
    for part in parts:
        if part is None or rules.keys() & part.keys():
            return None
        rules |= part
    return rules
