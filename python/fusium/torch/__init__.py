"""Makes unmodified PyTorch code run on Fusium."""

from fusium.torch._dropin import Stats, disable, enable, enabled, reset_stats, stats

__all__ = ["Stats", "disable", "enable", "enabled", "reset_stats", "stats"]
