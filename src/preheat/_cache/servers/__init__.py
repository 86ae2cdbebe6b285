"""A client's side of the Preheat servers."""

from preheat._cache.servers.servers import DemandEntry, DemandReply, Resolved, Runs, Servers

__all__ = ["DemandEntry", "DemandReply", "Resolved", "Runs", "Servers"]
