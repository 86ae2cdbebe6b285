"""Keeping up with a source that moves."""

from preheat._cache.follower_marks import mark_followed
from preheat._cache.following.follower import Follower, follow_models
from preheat._cache.following.superseded import in_use, move_on_to, remove_superseded
from preheat._cache.following.watch import SourceWatch, is_told

__all__ = [
    "Follower",
    "SourceWatch",
    "follow_models",
    "in_use",
    "is_told",
    "mark_followed",
    "move_on_to",
    "remove_superseded",
]
