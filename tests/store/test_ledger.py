"""Properties of spans, block cuts and the ledger, each against a plain model of it."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import pytest
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

from preheat._manifest import BLOCK_SIZE, Block, File, Header, Level, TensorInfo
from preheat._spans import Spans
from preheat._store import DiskStore, journal
from preheat._store.ledger import ROW
from preheat._transfer import Layout, Want, admission
from preheat._transfer.wanted_file import WantedFile

KEY = "0" * 32
span_lists = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=6)


def members(spans):
    return {n for start, end in spans for n in range(start, end)}


@given(span_lists, span_lists)
def test_spans_are_sets_of_offsets(left, right):
    a, b, x, y = Spans(left), Spans(), members(left), members(right)
    for span in right:
        b.add(*span)
    assert list(b) == list(Spans(right))
    assert [members(s) for s in (a | b, a & b, a - b)] == [x | y, x & y, x - y]
    assert (a.size, bool(a)) == (len(x), bool(x))
    for start, end in right:
        assert a.covers(start, end) == (set(range(start, end)) <= x)


@st.composite
def layouts(draw):
    sizes = st.one_of(st.integers(0, 100), st.integers(0, 3 * BLOCK_SIZE), st.just(BLOCK_SIZE))
    head = at = draw(st.integers(1, 100))
    tensors = []
    for number, (gap, size) in enumerate(draw(st.lists(st.tuples(sizes, sizes), max_size=6))):
        tensors.append(TensorInfo(str(number), "U8", (size,), at + gap, size))
        at += gap + size
    return Layout(File("a.gguf", at + draw(sizes), KEY), Header(head, tensors), bytes(head))


@given(layouts())
def test_blocks_cover_the_file_and_start_with_each_tensor(layout):
    edges = layout.edges
    assert (edges[0], edges[-1]) == (0, layout.file.size)
    assert all(0 < b - a <= BLOCK_SIZE for a, b in itertools.pairwise(edges))
    for tensor in layout.tensors:
        inside = [e - tensor.offset for e in edges if 0 <= e - tensor.offset < tensor.size]
        assert inside == list(range(0, tensor.size, BLOCK_SIZE))


@given(layouts(), st.data())
def test_a_plan_is_whole_blocks_that_hold_what_is_wanted_and_fit_the_room(layout, data):
    offsets = st.integers(len(layout.head), layout.file.size)
    wanted = Spans(data.draw(st.lists(st.tuples(offsets, offsets), max_size=4)))
    entry = WantedFile(Want(layout, wanted), None, None)
    assert not wanted - entry.lacks
    assert {edge for span in entry.lacks for edge in span} <= set(layout.edges)
    extra = entry.lacks - Spans(layout.widen(*span) for span in wanted)
    assert layout.is_padding(extra)
    room = data.draw(st.integers(0, 2 * layout.file.size))
    fitting = admission._fitting(entry, room)
    assert not fitting - entry.lacks
    assert fitting.size <= admission._cost(entry, fitting) <= room


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from(Level)), max_size=10), st.data())
def test_a_ledger_cut_or_damaged_anywhere_marks_only_what_was_written(puts, data):
    content = [bytes([number + 1]) * 100 for number in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        store, levels = DiskStore(Path(folder)), {}
        with contextlib.closing(store.hold(KEY, 800, create=True)) as mirror:
            mirror.begin()
            for n, level in puts:
                mirror.put([Block(100 * n, 100, blake3(content[n]).digest(), level)], content[n])
                levels[100 * n] = max(level, levels.get(100 * n, level))
        with contextlib.closing(store.hold(KEY, 800)) as mirror:
            assert {block.offset: block.level for block in mirror.ledger.blocks()} == levels

        path = Path(folder, "files", f"{KEY}.ledger")
        whole = path.read_bytes()
        at = data.draw(st.integers(0, len(whole)))
        rest = whole[at + data.draw(st.integers(0, len(whole))) :]
        path.write_bytes(whole[:at] + data.draw(st.binary(max_size=40)) + rest)
        with contextlib.closing(store.hold(KEY, 800, create=True)) as mirror:
            for block in mirror.ledger.blocks():
                assert mirror.read(block.offset, block.offset + 100) == content[block.offset // 100]
                assert block.level <= levels[block.offset]


@pytest.mark.parametrize(
    ("level", "end", "offset", "length"),
    [(3, 4, 0, 4), (0, 5, 0, 4), (0, 4, 1 << 63, 4), (0, 4, 0, (1 << 32) - 1)],
)
def test_an_impossible_frame_with_a_true_crc_marks_nothing(tmp_path, level, end, offset, length):
    store = DiskStore(tmp_path)
    with contextlib.closing(store.hold(KEY, 4, create=True)) as mirror:
        row = ROW.pack(offset, length, blake3(bytes(4)).digest())
        frame = journal.Frame(journal.Kind.BLOCKS, level, 0, end, b"old boot", -1, row)
        with (store.files / f"{KEY}.ledger").open("ab") as ledger:
            ledger.write(journal.encode(mirror.generation, frame))
    with contextlib.closing(store.hold(KEY, 4, create=True)) as mirror:
        assert not mirror.ledger.present


def test_a_row_longer_than_a_block_is_damaged_and_is_not_read(tmp_path, monkeypatch):
    with contextlib.closing(DiskStore(tmp_path).hold(KEY, 4, create=True)) as mirror:
        monkeypatch.delattr("preheat._system.disk.read_at")
        rows = [Block(0, 0xFFFFFFFF, bytes(32))]
        assert mirror.damaged(rows) == rows


def test_two_writers_that_disagree_discard_the_generation(tmp_path):
    store = DiskStore(tmp_path)
    with (
        contextlib.closing(store.hold(KEY, 4, create=True)) as first,
        contextlib.closing(store.hold(KEY, 4)) as second,
    ):
        for mirror, data in ((first, b"aaaa"), (second, b"bbbb")):
            mirror.begin()
            mirror.write(0, data)
        for mirror, data in ((first, b"aaaa"), (second, b"bbbb")):
            mirror.mark([Block(0, 4, blake3(data).digest(), Level.FIRST_USE)])
        assert second.ledger.condemned
    assert store.hold(KEY, 4) is None


def test_a_late_writer_marks_nothing_in_the_next_generation(tmp_path):
    store = DiskStore(tmp_path)
    with contextlib.closing(store.hold(KEY, 4, create=True)) as late:
        late.begin()
        store.remove(KEY)
        store.hold(KEY, 4, create=True).close()
        late.put([Block(0, 4, blake3(b"aaaa").digest())], b"aaaa")
    with contextlib.closing(store.hold(KEY, 4)) as mirror:
        assert not mirror.ledger.present
