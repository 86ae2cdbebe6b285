"""Which tensors are wanted, and which tensors of a model those are. No I/O."""

from preheat._selection.architecture import Architecture
from preheat._selection.selection import OUTSIDE, LayerRange, Layers, Names, Rank, Selection, Stage

__all__ = ["OUTSIDE", "Architecture", "LayerRange", "Layers", "Names", "Rank", "Selection", "Stage"]
