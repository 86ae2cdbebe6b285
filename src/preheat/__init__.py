"""Load just the model weights a node needs: in parallel, verified and cached."""

from typing import TYPE_CHECKING

from preheat._cache import Cache, CachedModel, Verification
from preheat._cache.cache import follow, load, open, preload, pull, push, stream
from preheat._cache.following import Follower
from preheat._errors import (
    AccessError,
    CancelledError,
    ChangedError,
    Error,
    FormatError,
    FrameworkError,
    IntegrityError,
    NoSpaceError,
    NotFoundError,
    OriginError,
    PreheatWarning,
    StoreError,
    UsageError,
)
from preheat._manifest import TensorInfo
from preheat._model import Model
from preheat._store import MemoryStore, Store
from preheat._transfer import Job, Progress

if TYPE_CHECKING:
    from preheat._pool import Pool

__version__ = "0.1.0"

__all__ = [
    "AccessError",
    "Cache",
    "CachedModel",
    "CancelledError",
    "ChangedError",
    "Error",
    "Follower",
    "FormatError",
    "FrameworkError",
    "IntegrityError",
    "Job",
    "MemoryStore",
    "Model",
    "NoSpaceError",
    "NotFoundError",
    "OriginError",
    "Pool",
    "PreheatWarning",
    "Progress",
    "Store",
    "StoreError",
    "TensorInfo",
    "UsageError",
    "Verification",
    "follow",
    "load",
    "open",
    "preload",
    "pull",
    "push",
    "stream",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "Pool":  # few programs want it, and it brings asyncio
            from preheat._pool import Pool

            return Pool
        raise AttributeError(f"module 'preheat' has no attribute {name!r}")
