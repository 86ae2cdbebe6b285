"""An opened snapshot: select, load, stream, slice."""

from preheat._model.checkpoint import Checkpoint, Picked
from preheat._model.model import Model, TensorSlice
from preheat._model.reading import Piece, batches, fill, pieces_of, spans_by_key, spans_of, start
from preheat._model.shards import HEADER_THREADS
from preheat._model.streams import Stream
from preheat._model.use import OUTSIDE, Observer, Use

__all__ = [
    "HEADER_THREADS",
    "OUTSIDE",
    "Checkpoint",
    "Model",
    "Observer",
    "Picked",
    "Piece",
    "Stream",
    "TensorSlice",
    "Use",
    "batches",
    "fill",
    "pieces_of",
    "spans_by_key",
    "spans_of",
    "start",
]
