"""What `preheat run` answers, request by request."""

import io
import os
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

import preheat
from preheat._run.exchange import read_body
from tests.run.helpers import WEIGHTS_FILE, running
from tests.support import faults, models
from tests.support.scene import MB, REPO, WEIGHTS, add, stack
from tests.support.wire import Reply

DATA = models.checkpoint(stack())[WEIGHTS_FILE]


def test_a_range_is_the_hubs_until_the_file_is_here_and_a_resume_is_checked(cli, hub):
    add(hub, stack())
    with running(cli) as endpoint:
        assert endpoint.file(Range="bytes=0-7").data == DATA[:8]
        assert hub.sent(WEIGHTS) == 8
        hub.fail(faults.flip(), at=3 * MB)
        reply = endpoint.file(Range=f"bytes={MB}-")
        assert (reply.status, reply.data == DATA[MB:]) == (206, True)
        hub.down()
        assert endpoint.file(Range="bytes=8-15").data == DATA[8:16]
        assert endpoint.file(Range=f"bytes={len(DATA)}-").status == 416


def test_the_bytes_are_those_of_the_headers_though_the_branch_moves(cli, hub):
    add(hub, stack())
    with running(cli) as endpoint:
        place = endpoint.file(method="HEAD").headers["Location"]
        add(hub, stack(seed=1))
        endpoint(f"/api/models/{REPO}/commit/main", "POST")
        assert (endpoint.file().data == DATA) is False
        assert (endpoint(place.removeprefix(endpoint.url)).data == DATA) is True


def test_errors_are_the_hubs_own_and_an_outage_is_no_404(cli, hub):
    commit = hub.add(REPO, {"config.json": b"{}"})
    with running(cli) as endpoint:
        headers = endpoint.file("none", "HEAD").headers
        assert (headers["X-Error-Code"], headers["X-Repo-Commit"]) == ("EntryNotFound", commit)
        assert endpoint.file(repo="org/none").headers["X-Error-Code"] == "RepoNotFound"
        reply = endpoint(f"/{REPO}/resolve/..%2F..%2Fx/config.json")
        assert reply.headers["X-Error-Code"] == "RevisionNotFound"
        hub.down()
        assert [endpoint.file(repo="org/new").status, endpoint("/api/whoami-v2").status] == [
            502
        ] * 2


def test_a_listing_has_no_xet_names_and_other_replies_pass_as_they_come(cli, hub):
    listing = Reply.json([{"path": "a", "xetHash": "1"}], headers={"Link": f"<{hub.url}/next>"})
    hub.fail(lambda *_: listing, path="*/tree/main", times=None)
    hub.fail(
        lambda request, _: Reply(201, {}, request.body, framing="chunked"),
        path="/echo",
        method="PUT",
    )
    hub.fail(lambda *_: Reply(200, {}, bytes(100), stop=10), path="/cut")
    with running(cli) as endpoint:
        reply = endpoint(f"/api/models/{REPO}/tree/main")
        assert (reply.json(), reply.headers["Link"]) == ([{"path": "a"}], f"<{endpoint.url}/next>")
        assert endpoint(f"/api/datasets/{REPO}/tree/main").json()[0]["xetHash"] == "1"
        reply = endpoint("/echo", "PUT", body=iter([b"ab", b"cd"]), chunked=True)
        assert (reply.status, reply.data) == (201, b"abcd")
        with pytest.raises(Exception, match="IncompleteRead"):
            endpoint("/cut")


@pytest.mark.parametrize("prefix", ["", "/mirror"])
def test_a_relative_redirect_stays_relative(cli, hub, prefix):
    """The hub gives one for a dataset's small files. huggingface_hub 0 and 1 follow no other."""
    place = "/api/resolve-cache/datasets/org/data/1/rows?etag=e"
    hub.fail(lambda *_: Reply(307, {"Location": prefix + place}), path="*/rows")
    with running(cli, HF_ENDPOINT=hub.url + prefix) as endpoint:
        assert endpoint("/datasets/org/data/resolve/main/rows").headers["Location"] == place


def test_a_file_that_needs_xet_keeps_the_hubs_offer_of_it(cli, hub):
    add(hub, stack())
    rows = [{"type": "file", "path": WEIGHTS_FILE, "lfs": {"oid": "a" * 64, "size": 60 * 10**9}}]
    hub.fail(lambda *_: Reply.json(rows), path="*/tree/*")
    hub.fail(faults.header("X-Xet-Hash", "b" * 64), method="HEAD")
    with running(cli) as endpoint:
        assert endpoint.file(method="HEAD").headers["X-Xet-Hash"] == "b" * 64


def test_a_file_over_the_budget_still_comes(cli, hub):
    add(hub, stack())
    with running(cli, PREHEAT_MAX_SIZE="1MB") as endpoint:
        assert (endpoint.file().data == DATA) is True
    assert "straight from the hub, unchecked" in endpoint.stderr


def test_a_slow_download_keeps_its_client_waiting(cli, hub, tmp_path):
    add(hub, stack())
    hub.hold_after(MB)
    with (
        running(cli) as endpoint,
        endpoint.start_download("User-Agent: curl", "Connection: close") as client,
        client.makefile("rb") as stream,
    ):
        assert stream.readline() == b"HTTP/1.1 100 Continue\r\n"
        hub.release()
        assert stream.read().endswith(DATA)


def test_no_page_and_no_other_account_is_served(cli, hub):
    add(hub, stack())
    with running(cli, HF_ENDPOINT=hub.url.replace("//", "//me:secret@")) as endpoint:
        assert endpoint.file(Host="rebound.test").status == 403
        reply = endpoint.file(Origin="http://page.test")
        assert reply.headers["Location"] == f"{hub.url}/{REPO}/resolve/main/{WEIGHTS_FILE}"
        if os.geteuid() == 0:
            ask = "import os, sys, http.client as h, encodings.idna; os.setuid(65534); "
            ask += "c = h.HTTPSConnection(sys.argv[1]); c.request('GET', '/api/whoami-v2'); "
            ask += "print(c.getresponse().status)"
            command = [sys.executable, "-c", ask, urlsplit(endpoint.url).netloc]
            env = {**os.environ, "SSL_CERT_FILE": endpoint.bundle}
            assert subprocess.check_output(command, env=env) == b"403\n"
        assert hub.requests == []
        endpoint("/api/whoami-v2")
        assert hub.requests[0].headers["Authorization"] == "Basic bWU6c2VjcmV0"


@pytest.mark.parametrize(
    ("data", "length", "chunked"),
    [(b"", "-1", False), (b"a", "2", False), (b"", "9" * 12, False), (b"zz\r\n", "", True)],
)
def test_a_body_that_cannot_be_read_is_refused(data, length, chunked):
    with pytest.raises(preheat.UsageError):
        read_body(io.BytesIO(data), length, chunked=chunked)
