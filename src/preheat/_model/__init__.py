"""An opened snapshot: select, load, stream, slice."""

from preheat._model.checkpoint import Checkpoint
from preheat._model.model import Model, Stream, TensorSlice
from preheat._model.picked import Picked
from preheat._model.reading import wants_of
from preheat._model.use import Observer, Use
from preheat._selection import OUTSIDE

__all__ = [
    "OUTSIDE",
    "Checkpoint",
    "Model",
    "Observer",
    "Picked",
    "Stream",
    "TensorSlice",
    "Use",
    "wants_of",
]
