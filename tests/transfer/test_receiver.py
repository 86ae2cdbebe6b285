import contextlib
import zlib

import pytest
from blake3 import blake3

from preheat._errors import CancelledError, DiscardedError, TransientError
from preheat._manifest import Block, Level
from preheat._transfer.filehash import Crc
from preheat._transfer.receiver import MismatchError, Receiver
from preheat._transfer.transfer import Guard
from tests.transfer.parts import BLOCKS, DATA, Body, present, wanted


def receiver(file, body, guard=None, on_mark=lambda: None):
    """Its chunks are shorter than a block."""
    options = {"on_read": lambda count, now: None, "on_mark": on_mark, "connections": 1}
    return Receiver(file, body, memoryview(bytearray(64)), guard=guard or Guard(), **options)


@pytest.mark.parametrize(("known", "level"), [(False, Level.FIRST_USE), (True, Level.PUBLISHED)])
def test_blocks_are_marked_with_their_digests_and_level(known, level):
    receiver(file := wanted(known=known), Body(0, 400)).take(0, 0, 400)
    assert present(file) == [(0, 400)]
    marks = [(block.digest, block.level) for block in file.mirror.ledger.blocks()]
    assert marks == [(block.digest, level) for block in BLOCKS]


def test_only_what_was_asked_for_is_kept_of_a_wider_reply():
    receiver(file := wanted(), Body(0, 400)).take(100, 100, 300)
    assert present(file) == [(100, 300)]
    assert file.mirror.read(0, 100) + file.mirror.read(300, 400) == bytes(200)


def test_a_mismatch_keeps_the_blocks_before_it_and_resumes_from_none_of_its_own():
    taker = receiver(file := wanted(known=True), Body(0, 400, flip=210))
    with pytest.raises(MismatchError) as caught:
        taker.take(0, 0, 400)
    assert (caught.value.got.offset, taker.written, present(file)) == (200, 200, [(0, 200)])


def test_a_drop_leaves_half_a_block_written_and_unmarked():
    taker = receiver(file := wanted(known=True), Body(0, 400, drop=150))
    with pytest.raises(TransientError):
        taker.take(0, 0, 400)
    assert (taker.written, present(file)) == (150, [(0, 100)])
    receiver(file, Body(150, 400)).take(100, 150, 400)
    assert present(file) == [(0, 400)]


def test_a_resumed_block_is_hashed_as_it_lies_in_the_mirror():
    (file := wanted(known=True)).mirror.write(0, b"?" + DATA[1:50])
    with pytest.raises(MismatchError):
        receiver(file, Body(50, 400)).take(0, 50, 400)
    assert not present(file)


def test_an_unsized_reply_counts_only_once_it_has_ended():
    taker = receiver(file := wanted(), Body(0, 400, sized=False))
    taker.take(0, 0, 200)
    assert (taker.written, present(file)) == (0, [])
    taker.finish()
    assert present(file) == [(0, 200)]


def test_an_unsized_reply_that_drops_after_the_wanted_blocks_gives_nothing():
    taker = receiver(file := wanted(), Body(0, 400, sized=False, drop=399))
    taker.take(0, 0, 200)
    with pytest.raises(TransientError):
        taker.finish()
    assert not present(file)


def test_once_the_guard_is_closed_the_mirror_is_left_alone():
    file, guard = wanted(), Guard()
    with pytest.raises(CancelledError):
        receiver(file, Body(0, 400), guard, on_mark=guard.close).take(0, 0, 400)
    assert present(file) == [(0, 100)]
    assert file.mirror.read(128, 400) == bytes(272)


def test_a_second_digest_for_a_block_condemns_the_file():
    receiver(file := wanted(), Body(0, 100)).take(0, 0, 100)
    with pytest.raises(DiscardedError):
        receiver(file, Body(0, 100, flip=5)).take(0, 0, 100)
    assert present(file) == [(0, 100)]


def test_a_whole_part_leaves_its_crc():
    (file := wanted()).crc = Crc("crc32")
    receiver(file, Body(0, 400)).take(100, 100, 300)
    assert list(file.part_crcs) == [100]
    assert file.part_crcs[100].hexdigest() == f"{zlib.crc32(DATA[100:300]):08x}"


@pytest.mark.parametrize(("offset", "size"), [(300, 100), (150, 50)], ids=["same cut", "another"])
def test_a_parts_crc_never_stands_for_another_writers_bytes(offset, size):
    (file := wanted()).crc = Crc("crc32")
    file.mirror.put([Block(offset, size, blake3(bytes(size)).digest())], bytes(size))
    with contextlib.suppress(DiscardedError):
        receiver(file, Body(0, 400)).take(0, 0, 400)
    assert file.mirror.read(offset, offset + size) == bytes(size)
    assert not file.part_crcs
