"""Before a call relies on what the store has of a file: does it agree with all else known?"""

from preheat._errors import DiscardedError, IntegrityError, warn
from preheat._manifest import Block, Level
from preheat._spans import Spans
from preheat._store import Holding, LocalMirror
from preheat._transfer.entry import Entry
from preheat._transfer.hashes import Known
from preheat._transfer.layout import Layout
from preheat._transfer.supply import Supply
from preheat._transfer.work import Work


def audit(supply: Supply, entry: Entry, work: Work, *, verify: bool) -> None:
    """Leave the entry's holding with no wanted block that is known to be wrong."""
    holding = entry.holding
    if holding is None:
        return
    if isinstance(holding, LocalMirror):
        _same_head(entry.layout, holding)
        if entry.known is not None:
            _check_in_place(entry, holding, entry.known, work)
        return
    wrong: set[Block] = set()
    if verify:
        head = Spans.first(len(entry.layout.head))
        wrong.update(holding.damaged(holding.ledger.blocks_in(entry.spans | head)))
    if entry.known is not None:
        wrong.update(_compare(supply, entry, holding, entry.known))
    if wrong:
        sound = [block for block in holding.ledger.blocks() if block not in wrong]
        holding.keep_only(sound)
        reopen(supply, entry)
        if entry.holding is not None and wrong.intersection(entry.holding.ledger.blocks()):
            entry.holding.close()  # a read-only cache keeps them: do without it
            entry.holding = None
    else:
        _same_head(entry.layout, holding)


def reopen(supply: Supply, entry: Entry, *, create: bool = False) -> None:
    holding, entry.holding = entry.holding, None
    if holding is not None:
        holding.close()
    entry.holding = supply.take(entry.layout.file, create=create)
    if entry.holding is not None:
        _same_head(entry.layout, entry.holding)


def _same_head(layout: Layout, holding: Holding) -> None:
    """A header parsed from one generation serves another only if its bytes are the same."""
    if not layout.head or (holding.generation and holding.generation == layout.generation):
        return
    size = len(layout.head)
    head = holding.read(0, size) if holding.ledger.present.covers(0, size) else None
    if head is None:
        if not holding.begin():
            return
        holding.put(layout.head_blocks(), layout.head)
    elif head != layout.head:
        file = layout.file
        raise DiscardedError(f"The header of {file.path} changed in the cache.", key=file.key)
    layout.generation = holding.generation


def overruled(holding: Holding, known: Known, spans: Spans) -> list[Block]:
    """Judge again what was taken at first use: confirm it, or return it as wrong."""
    right, wrong = [], []
    for block in holding.ledger.blocks_in(holding.ledger.unproven(spans)):
        # A server's first use is no better than ours.
        if (expected := known.get(block.offset, block.size)) is not None and expected.level:
            if expected.digest == block.digest:
                right.append(expected)
            else:
                wrong.append(block)
    for level in (Level.FILE, Level.PUBLISHED):
        if same := Spans((b.offset, b.offset + b.size) for b in right if b.level == level):
            holding.vouch(same, level)
    return wrong


def _compare(supply: Supply, entry: Entry, holding: Holding, known: Known) -> list[Block]:
    file, head = entry.layout.file, len(entry.layout.head)
    wrong = overruled(holding, known, entry.spans | Spans.first(head))
    if not wrong:
        return []
    if known.may_be_left_over and supply.offline:
        raise known.refusal(file, wrong[0])  # they may be right, and the only copy
    problem = f"What was cached of {file.path} does not match {known.name}."
    if file.key in supply.given:
        supply.given.discard(file.key)
        holding.denounce(wrong)
        raise IntegrityError(
            f"{problem}\nThe tensors already taken from it may be wrong: load them again."
        )
    warn(f"{problem}\nFetching it again. Tensors loaded from it earlier may be wrong.")
    if wrong[0].offset < head:
        holding.discard(condemn=True)
        raise DiscardedError(problem, key=file.key)
    return wrong


def _check_in_place(entry: Entry, mirror: LocalMirror, known: Known, work: Work) -> None:
    """A local file has no ledger, so the wanted blocks are hashed on each load."""
    spans = entry.spans | Spans.first(len(entry.layout.head))
    blocks = [b for b in known.blocks.values() if spans.within(b.offset, b.offset + b.size)]
    if wrong := mirror.damaged(blocks):
        known.overrule(entry.layout, mirror.digest(wrong[0]), work)
    else:
        mirror.vouch(Spans((b.offset, b.offset + b.size) for b in blocks), Level.PUBLISHED)
