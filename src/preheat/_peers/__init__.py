"""Who fetches which piece, and from whom. Nothing here reads a clock or does I/O.

docs/internals/protocols.md has the outline.
"""

from preheat._peers.neighbours import CLIQUE, GUEST, Neighbour, Neighbourhood
from preheat._peers.notes import (
    BLOCKS_HEADER,
    FileNote,
    Note,
    blocks_header,
    parse_blocks,
    parse_note,
)
from preheat._peers.outlook import Assignment
from preheat._peers.pieces import MOST_BLOCKS, Wish
from preheat._peers.schedule import Schedule

__all__ = [
    "BLOCKS_HEADER",
    "CLIQUE",
    "GUEST",
    "MOST_BLOCKS",
    "Assignment",
    "FileNote",
    "Neighbour",
    "Neighbourhood",
    "Note",
    "Schedule",
    "Wish",
    "blocks_header",
    "parse_blocks",
    "parse_note",
]
