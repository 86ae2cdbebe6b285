"""Plain cases of the faults that the sweeps, the soak and the fuzzer have found."""

import contextlib
import os

import preheat
from preheat._cache import core_of
from preheat._origins import parse_source
from preheat._spans import Spans
from preheat._transfer import CallContext, Want
from preheat._transfer.transfer import Transfer
from tests.support.models import assert_same
from tests.support.scene import MB, SOURCE, add, stack


def test_a_fetch_ends_when_another_has_brought_its_blocks(hub, cache, monkeypatch):
    """A swarm asks for nothing that has become present, so no request of its own ends it."""
    core, call, source = core_of(cache), CallContext(), parse_source(add(hub, stack(2)))
    snapshot, _ = core.resolve(source, core.origin(source), call)
    with contextlib.closing(core.content(source, snapshot)) as content, monkeypatch.context() as it:
        layout = content.layout(content.files["model.safetensors"], call)
        it.setattr(Transfer, "_share_out", lambda transfer, requests: [])
        with content.fetch([Want(layout, Spans.first(len(layout.head) + MB))], call) as fetch:
            it.undo()
            cache.load(str(source), layers=0, framework="numpy")
            fetch[layout].refresh()
            fetch.wait()


def test_a_power_cut_while_a_branch_moves_leaves_it_somewhere(hub, cache, monkeypatch):
    add(hub, stack(1, 100))
    cache.pull(SOURCE)
    add(hub, new := stack(1, 100, seed=1))
    synced = {path.stat().st_ino for path in cache.path.glob("records/refs/*")}
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino))
    assert_same(cache.load(SOURCE, framework="numpy"), new)
    [ref] = cache.path.glob("records/refs/*")
    if ref.stat().st_ino not in synced:
        ref.write_bytes(b"")
    assert_same(preheat.Cache(offline=True).load(SOURCE, framework="numpy"), new)
