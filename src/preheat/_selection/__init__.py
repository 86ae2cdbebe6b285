"""Which tensors are wanted, and which tensors of a model those are. No I/O."""

from preheat._selection.architecture import Architecture
from preheat._selection.selection import OUTSIDE, Layers, Names, Rank, Selection, Span, Stage

__all__ = ["OUTSIDE", "Architecture", "Layers", "Names", "Rank", "Selection", "Span", "Stage"]
