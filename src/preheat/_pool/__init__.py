"""The memory tier: layers kept resident, in RAM or on a device."""

from preheat._pool.pool import Pool

__all__ = ["Pool"]
