"""A client's side of the Preheat servers."""

from preheat._cache.servers.servers import Resolved, Runs, Servers, Wish, Wishes

__all__ = ["Resolved", "Runs", "Servers", "Wish", "Wishes"]
