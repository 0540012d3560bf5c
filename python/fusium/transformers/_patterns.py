"""What a model passes to its layers in place of a dense mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fusium.transformers._rules import Rules, rules_of


class Pattern:
    """Options of `fusium.sdpa`. To a model that computes with its mask, it is the mask that eager attention gets."""

    ndim = 4

    def __init__(self, options: dict[str, Any], request: dict[str, Any]) -> None:
        self.options = options
        self.shape = torch.Size((request["batch_size"], 1, request["q_length"], request["kv_length"]))
        self._request = request
        self._dense: Tensor | None = None

    def dense(self) -> Tensor:
        """Returns the additive mask (B, 1, Lq, Lkv)."""
        if self._dense is None:
            self._dense = masking_utils.eager_mask(**self._request)
        return self._dense

    def contiguous(self) -> "Pattern":
        return self

    def to(self, *where: Any, **how: Any) -> Any:
        """Stays a pattern if only the device changes, as between the parts of a model that is spread over several."""
        if not where or not isinstance(where[0], (torch.device, str, int)) or len(where) > 1 or "dtype" in how:
            return self.dense().to(*where, **how)
        options, request = tree_map_only(Tensor, lambda x: x.to(*where, **how), (self.options, self._request))
        return Pattern(options, request | {"device": where[0]})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Pattern, Pattern.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.dense(), name)(*args)


for _name in ("getitem", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg", "eq", "ne", "lt", "gt", "ge"):
    setattr(Pattern, f"__{_name}__", _forwarded(f"__{_name}__"))


def make_pattern(
    *,
    attention_mask: Any = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **request: Any,
) -> Pattern | Tensor:
    """Is the mask function of transformers' interface. What no options express becomes a dense mask."""
    if isinstance(attention_mask, Pattern):  # `generate` has made it already.
        return attention_mask
    request = {"q_offset": 0, "kv_offset": 0, "mask_function": masking_utils.causal_mask_function} | request
    request["q_offset"] = request["q_offset"] + 0  # A static cache's is a tensor that its first layer will advance.
    request["attention_mask"] = attention_mask
    rules = _plain_rules(request, allow_is_causal_skip, allow_is_bidirectional_skip)
    options = _inspected_options(request) if rules is None else _options(rules, request)
    return masking_utils.eager_mask(**request) if options is None else Pattern(options, request)


def _plain_rules(request: dict[str, Any], only_causal: bool, only_bidirectional: bool) -> Rules | None:
    """Finds the usual rules in a way that torch.compile can trace."""
    if request["mask_function"] in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        return rules_of(request["mask_function"])
    size = request.get("local_size")
    if (
        size is None
        or not torch.compiler.is_compiling()
        or getattr(request.get("config"), "attention_chunk_size", None)
    ):
        return None
    if only_causal:
        return {"causal": True, "left": size - 1}
    return {"left": size, "right": size} if only_bidirectional else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _inspected_options(request: dict[str, Any]) -> dict[str, Any] | None:
    rules = rules_of(request["mask_function"])
    return None if rules is None else _options(rules, request)


def _options(rules: Rules, request: dict[str, Any]) -> dict[str, Any] | None:
    batch, keys, first_key = request["batch_size"], request["kv_length"], request["kv_offset"]
    options: dict[str, Any] = {}
    if "left" in rules:
        options["window"] = rules["left"], rules.get("right")
    end = request["q_offset"] + request["q_length"] - first_key  # Of the keys up to the last query's own.
    if rules.get("causal"):
        options["causal"] = "bottom_right"
        if isinstance(end, Tensor):
            options["kv_lengths"] = end.expand(batch)
        elif end < keys:
            options["kv_lengths"] = torch.full((batch,), end, device=request.get("device"))
        elif end > keys:
            return None
    elif "left" in rules and (isinstance(end, Tensor) or end != request["q_length"]):
        return None

    padding = masking_utils.prepare_padding_mask(request["attention_mask"], keys, first_key)
    if padding is not None:
        if padding.dim() != 2:
            return None
        if is_tracing(padding) or not padding.all():
            options["mask"] = padding[:, None, None, first_key : first_key + keys].bool()
    return _packed(options, rules["sequences"]) if "sequences" in rules else options


def _packed(options: dict[str, Any], sequences: Tensor) -> dict[str, Any] | None:
    """Adds where each sequence starts when the rows of the batch lie end to end."""
    if "mask" in options or "kv_lengths" in options or is_tracing(sequences):
        return None
    steps = sequences.diff()
    if (steps < 0).any():
        return None
    if not steps.any():
        return options
    starts = torch.nn.functional.pad(steps != 0, (1, 0), value=True).flatten()
    offsets = torch.nn.functional.pad(starts, (0, 1), value=True).nonzero().flatten()
    return options | {"q_offsets": offsets, "kv_offsets": offsets}
