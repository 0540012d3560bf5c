"""A cache that keeps keys and values as 8-bit or 4-bit integers."""

from collections.abc import Callable
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

import fusium
from fusium._errors import Error
from fusium._quantized import Quantized

_LEAST_SPARE = 32
"""Storage has room for an eighth more tokens than it holds, and at least for this many."""


def _refuse(use: str) -> NoReturn:
    raise Error(
        f"the model computes with its cached keys or values ({use}), and only attention can read a QuantizedCache; "
        "expected a plain cache for this model",
        "unsupported",
    )


class Stored:
    """Keys or values on their way from the cache to attention. A model may look at their shape and move them."""

    def __init__(self, quantized: Quantized) -> None:
        self.quantized, self.shape = quantized, torch.Size(quantized.shape)

    def to(self, device: Any) -> "Stored":
        if not isinstance(device, (torch.device, str, int)):
            _refuse("to")
        return Stored(self.quantized.map(lambda part: part.to(device)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(name)

    def __getitem__(self, _: Any) -> NoReturn:
        _refuse("indexing")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        _refuse(function.__name__)


class QuantizedLayer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's tokens, which are those from `start` to `end` of its storage."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, dtypes: tuple[str, str], group: int | Literal["token"], window: int | None) -> None:
        super().__init__()
        self.dtypes, self.group, self.window = dtypes, group, window
        self.is_sliding = window is not None
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.storage: list[Quantized] = []
        self.start = self.end = self.seen = 0
        self.is_initialized = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        pairs = zip((key_states, value_states), self.dtypes, strict=True)
        self.storage = [fusium.quantize(x[:, :, :0].detach(), dtype, self.group) for x, dtype in pairs]
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Stores the new tokens, and returns all that they may see. A prompt sees itself unquantized."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        batch, _, count, _ = key_states.shape  # type: ignore[assignment]
        if self.end + count > self.storage[0].shape[2]:
            self._move(self.end - self.start + count)
        positions = torch.full((batch,), self.end, device=key_states.device)
        for cache, new in zip(self.storage, (key_states, value_states), strict=True):
            fusium.store(cache, new, positions)

        visible = slice(self.end - self._needed(self.seen), self.end + count)
        seen = [cache.map(lambda part: part[:, :, visible]) for cache in self.storage] if self.seen else None
        self.end += count
        self.seen += count
        if not self.record_past:
            self._forget()
        return (key_states, value_states) if seen is None else (Stored(seen[0]), Stored(seen[1]))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        needed = self._needed(self.seen)
        return needed + query_length, self.seen - needed

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return self.window or -1

    def activate_past_recording(self, **_: Any) -> None:
        """Keeps what leaves the window until the next `crop`."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """Takes minus the number of the last tokens to remove."""
        count = min(-int(tokens_to_remove), self.seen)
        if count < 0:
            raise Error(f"crop is given {tokens_to_remove}; expected minus the number of tokens to remove")
        if self.end - count - self.start < self._needed(self.seen - count):
            raise Error("crop needs tokens that have left the window; call activate_past_recording first")
        self.end -= count
        self.seen -= count
        self._forget()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change(lambda part: part[torch.as_tensor(indices, device=part.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda part: part.repeat_interleave(repeats, 0))

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        self.storage = [cache.map(change) for cache in self.storage]

    def _needed(self, seen: int) -> int:
        """Returns how many of so many tokens the next one sees."""
        return seen if self.window is None else min(seen, self.window - 1)

    def _forget(self) -> None:
        self.start = self.end - self._needed(self.seen)
        if self.start > max(self.end - self.start, _LEAST_SPARE):
            self._move(self.end - self.start)

    def _move(self, tokens: int) -> None:
        """Moves the tokens to the front of new storage, which has room for so many and some more."""
        room = tokens + max(tokens // 8, _LEAST_SPARE) - (self.end - self.start)
        self._change(lambda part: torch.nn.functional.pad(part[:, :, self.start : self.end], (0, 0, 0, room)))
        self.start, self.end = 0, self.end - self.start


class QuantizedCache(DynamicCache):  # type: ignore[misc]
    """Is a `DynamicCache` of integers, which attention reads as they are.

    Args:
        config: The model's, whose attn_implementation must be "fusium".
        keys: "u8", "s8", "u4" or "s4".
        values: Likewise; by default the same as `keys`.
        group: How many neighbouring columns of a head share a scale; with "token", all of them.
    """

    def __init__(
        self, config: Any, keys: str = "u8", values: str | None = None, group: int | Literal["token"] = "token"
    ) -> None:
        implementation = config.get_text_config(decoder=True)._attn_implementation
        if implementation != "fusium":
            raise Error(f"the model's attn_implementation is {implementation!r}; expected 'fusium'")
        if isinstance(group, str) and group != "token":
            raise Error(f"group is {group!r}; expected a number of columns or 'token', since tokens come one by one")
        super().__init__(config=config)
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                window = getattr(layer, "sliding_window", None)
                self.layers[index] = QuantizedLayer((keys, values or keys), group, window)

    @property
    def nbytes(self) -> int:
        """The memory of the quantized layers, with their room to grow."""
        storage = [cache for layer in self.layers if isinstance(layer, QuantizedLayer) for cache in layer.storage]
        return sum(part.nbytes for cache in storage for part in cache.parts)
