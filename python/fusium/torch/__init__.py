"""Makes unmodified PyTorch code run on Fusium."""

from fusium.torch._dropin import disable, enable, enabled
from fusium.torch._frozen import freeze
from fusium.torch._stats import Stats, reset_stats, stats

__all__ = ["Stats", "disable", "enable", "enabled", "freeze", "reset_stats", "stats"]
