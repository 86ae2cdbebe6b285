"""Plain cases of the faults that the sweeps, the soak and the fuzzer have found."""

import contextlib

from preheat._cache import core_of
from preheat._origins import parse_source
from preheat._spans import Spans
from preheat._transfer import CallContext, Want
from preheat._transfer.transfer import Transfer
from tests.support.scene import MB, add, stack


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
