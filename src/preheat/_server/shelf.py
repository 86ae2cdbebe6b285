from preheat._server.snapshots import PendingError

__all__ = ["PendingError"]
