"""Finds the wrong blocks of a file that came as pieces, and has failed its hash.

Each block matched its sender's digest, so it was wrong already at the member that read it from the
origin. A member whose copy has passed can say which those are. Without one, blocks are compared
with the origin, each member's in turn, until a wrong one shows whose share to drop.
"""

import contextlib
import itertools
import random
import time
from collections import defaultdict

from preheat._manifest import Block
from preheat._store.base import mismatches
from preheat._store.ledger import end_of, runs
from preheat._transfer.call import CallContext
from preheat._transfer.readers import READER_ERRORS, Readers
from preheat._transfer.wanted_file import WantedFile

_ASK_EVERY = 0.5  # seconds between looks for a member that has mended its copy meanwhile


def wrong_blocks(file: WantedFile, readers: Readers, call: CallContext) -> set[Block]:
    """The blocks to drop. Empty where they cannot be told from the others."""
    peers = readers.peers_for(file.file)
    if peers is None or not (fetchers := peers.fetchers(file.file)):
        return set()
    blocks = file.mirror.ledger.blocks()
    shares = defaultdict[str, list[Block]](list)
    for block in blocks:
        shares[fetchers.get(block.offset, "")].append(block)
    # At random, so that members who all look at once do not all compare the same blocks.
    turns = [random.sample(found := list(runs(it)), len(found)) for it in shares.values()]
    wrong: list[Block] = []
    asked = -_ASK_EVERY
    with contextlib.suppress(*READER_ERRORS):
        for run in filter(None, itertools.chain(*itertools.zip_longest(*turns))):
            if time.monotonic() - asked >= _ASK_EVERY:
                proved, asked = peers.proved(file.file, afresh=True), time.monotonic()
                known = ((it, proved.get(it.offset, it.size)) for it in blocks) if proved else ()
                if wrong := [it for it, true in known if true and true.digest != it.digest]:
                    break
            data = readers.read(readers.origin, file.file, run[0].offset, end_of(run), call)
            if mismatches(run, data):
                wrong = shares[fetchers.get(run[0].offset, "")]
                break
    if wrong:
        peers.convict(file.file, {fetchers.get(block.offset, "") for block in wrong})
    return set(wrong)
