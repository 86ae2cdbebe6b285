"""Judging again, for `verify`, the blocks that were taken at first use."""

from preheat._manifest import Block, Level
from preheat._store import StoredFile
from preheat._transfer.call import CallContext
from preheat._transfer.layout import Layout, Want
from preheat._transfer.manifests import ManifestFinder
from preheat._transfer.readers import Readers


def judge_again(
    stored: StoredFile,
    layout: Layout,
    readers: Readers,
    manifests: ManifestFinder,
    call: CallContext,
) -> list[Block]:
    """The blocks that fail the file's own hash, or else the best digests that can be found.

    What passes is confirmed. What is proved wrong is denounced, so that no later load takes it.
    """
    ledger = stored.ledger
    if stored.complete and (hashes := readers.file_hashes(layout, call)):
        for chunk in stored.chunks():
            call.tick()
            hashes.update(chunk)
        if not hashes.mismatch():
            stored.vouch(ledger.present, Level.FILE)
            return []
        wrong, is_proved = ledger.blocks(), True
    elif digests := manifests.of_want(Want(layout, ledger.present), call):
        wrong = ledger.blocks() if digests.failure else digests.judge(stored, ledger.present)
        is_proved = not digests.may_be_left_over
    else:
        return []
    if wrong and is_proved:
        stored.denounce(wrong)
    return wrong
