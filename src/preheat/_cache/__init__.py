"""The front door: settings, open, pull, list, remove."""

from preheat._cache.cache import Cache, core_of
from preheat._cache.core import CacheCore
from preheat._cache.inventory import CachedModel
from preheat._cache.opened import OpenedModel
from preheat._cache.verify import Verification

__all__ = ["Cache", "CacheCore", "CachedModel", "OpenedModel", "Verification", "core_of"]
