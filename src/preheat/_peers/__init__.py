"""Who fetches which piece, and from whom. Nothing here reads a clock or does I/O.

docs/internals/protocols.md has the outline.
"""

from preheat._peers.neighbours import CLIQUE, Neighbour, Neighbourhood
from preheat._peers.notes import (
    BLOCKS_HEADER,
    FileNote,
    Note,
    blocks_header,
    parse_blocks,
    parse_note,
)
from preheat._peers.pieces import MOST_BLOCKS, WantedPieces
from preheat._peers.schedule import Schedule
from preheat._peers.view import Assignment

__all__ = [
    "BLOCKS_HEADER",
    "CLIQUE",
    "MOST_BLOCKS",
    "Assignment",
    "FileNote",
    "Neighbour",
    "Neighbourhood",
    "Note",
    "Schedule",
    "WantedPieces",
    "blocks_header",
    "parse_blocks",
    "parse_note",
]
