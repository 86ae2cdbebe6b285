"""Which tensors are wanted, and which tensors of a model those are. No I/O."""

from preheat._selection.architecture import Architecture
from preheat._selection.selection import Rank, Selection, Span

__all__ = ["Architecture", "Rank", "Selection", "Span"]
