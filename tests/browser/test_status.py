"""The server's status page, as an operator's browser shows it."""

import base64
import contextlib
import re

from tests.server.helpers import add
from tests.server.test_swarm import PATIENT, swarm
from tests.support import models, slow_disk
from tests.support.versions import stepped, trained

TOKEN, PATH = "the-read-token", "model.safetensors"
MARKUP = "<img src=x onerror=alert(1)>.bin"
LOGIN = {"Authorization": f"Basic {base64.b64encode(f'any:{TOKEN}'.encode()).decode()}"}
FAR_APART = f"""
import os, preheat._origins.frames as frames
os.environ["PREHEAT_TOKEN"], frames.is_this_machine = {TOKEN!r}, lambda host: False
"""


def shown(tab, server):
    """Each card's figure and caption, by its title."""
    tab.goto(server.url)
    tab.evaluate("stop()")  # or it reloads itself after 5 s, under whatever reads it then
    titles, texts = (tab.locator(tag).all_inner_texts() for tag in ("dt", "dd"))
    return {title: text.split("\n") for title, text in zip(titles, texts, strict=True)}


def test_it_shows_the_swarm_the_wire_and_a_disk_that_is_behind(page, hub, tmp_path):
    repo, tensors, complaints = add(hub, {"a": b""}), trained(), []
    last = {"prelude": slow_disk.PRELUDE}
    with (
        swarm(tmp_path, hub, 2, prelude=PATIENT + FAR_APART, last=last) as (giver, taker),
        contextlib.closing(page.context.browser.new_page(extra_http_headers=LOGIN)) as tab,
    ):
        tab.on("console", lambda message: complaints.append(message.text))
        for version in (tensors, stepped(tensors)):
            commit = hub.add(repo, (files := models.checkpoint(version)) | {MARKUP: b"a" * 1000})
            for member in (giver, taker):
                reply = member.get(f"/{repo}/resolve/{commit}/{PATH}", token=TOKEN)
                assert reply.data == files[PATH]
        hub.hold_after(0)
        asked = f"/v1/file?source=hf://{repo}@{commit}&path={MARKUP}"
        with giver.get(asked, token=TOKEN, preload_content=False):
            cards = shown(tab, giver)
            assert MARKUP in tab.locator("table").first.inner_text()
            assert tab.locator("img").count() == 0
        hub.release()
        tab.screenshot(path=tmp_path / "giver.png", full_page=True)
        assert cards["Waiting for the disk"] == ["0 B", "it keeps up"]
        assert re.fullmatch(r".* on the wire, [5-7]\d%", cards["Sent compressed"][1])
        assert re.fullmatch(r".* on the wire, \d%", cards["Sent as deltas"][1])

        cards = shown(tab, taker)
        tab.screenshot(path=tmp_path / "taker.png", full_page=True)
        assert cards["Waiting for the disk"][0].endswith(" MB")
        assert taker.metric("preheat_unwritten_bytes") > len(files[PATH])
        row = tab.get_by_role("row", name=f":{giver.port}").locator("td").all_inner_texts()
        assert row[2:] == ["up", cards["From members"][0]]
        assert cards["From members"][0].endswith(" MB")

        tab.set_viewport_size({"width": 400, "height": 800})
        tab.screenshot(path=tmp_path / "phone.png", full_page=True)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 400
    assert complaints == []
