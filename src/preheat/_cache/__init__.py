"""The front door: settings, open, pull, list, remove."""

from preheat._cache.cache import Cache
from preheat._cache.home import Home
from preheat._cache.inventory import CachedModel
from preheat._cache.opened import Opened
from preheat._cache.verify import Verification

__all__ = ["Cache", "CachedModel", "Home", "Opened", "Verification"]
