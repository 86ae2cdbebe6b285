"""What one call wants of a file, beside what the store has of it."""

from preheat._spans import Spans
from preheat._store import DiskMirror, Holding
from preheat._store.journal import FRAME_SIZE
from preheat._store.ledger import ROW
from preheat._transfer.hashes import Known
from preheat._transfer.layout import Layout

_PAGE = 4096


class Entry:
    def __init__(self, layout: Layout, spans: Spans, known: Known | None) -> None:
        self.layout, self.spans, self.known = layout, spans, known
        self.holding: Holding | None = None
        self.admitted = Spans()
        """The part of `lacks` that the store has room for."""

    @property
    def present(self) -> Spans:
        return self.holding.ledger.present if self.holding else Spans()

    @property
    def lacks(self) -> Spans:
        """The blocks to fetch. If they leave only padding, that too, so the file can be hashed."""
        layout, present = self.layout, self.present
        lacks = self.spans - present
        if not lacks:
            return lacks
        lacks = Spans(layout.widen(*span) for span in lacks) - present
        rest = Spans([(len(layout.head), layout.file.size)]) - (lacks | present)
        return lacks | rest if layout.is_padding(rest) else lacks

    def cost(self, spans: Spans) -> int:
        """An upper bound on the room that keeping `spans` takes: pages, rows and frames."""
        fresh = spans - self.holding.ledger.reserved if self.holding else spans
        if not fresh:
            return 0
        pages = sum(end - start + 2 * _PAGE for start, end in fresh)
        if isinstance(self.holding, DiskMirror):  # a power cut may keep room, and lose its frame
            pages = min(pages, max(self.holding.size + 2 * _PAGE - self.holding.allocated, 0))
        ledger = self.layout.count(fresh) * (ROW.size + FRAME_SIZE) + 2 * _PAGE
        return pages + ledger + (0 if self.holding else len(self.layout.head) + _PAGE)

    def fitting(self, room: int) -> Spans:
        """As many of the missing blocks, from the front, as fit in `room`."""
        lacks = self.lacks
        if self.cost(lacks) <= room:
            return lacks
        edges = self.layout.edges
        low, high = 0, len(edges) - 1
        while low < high:
            middle = (low + high + 1) // 2
            if self.cost(lacks & Spans.first(edges[middle])) <= room:
                low = middle
            else:
                high = middle - 1
        return lacks & Spans.first(edges[low])
