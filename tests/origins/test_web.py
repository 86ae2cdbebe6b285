import logging

import pytest

from preheat._errors import AccessError, OriginError, PreheatWarning, TransientError, UsageError
from tests.origins.helpers import DATA, NAME, OpenedModel, everything_in, serve_data
from tests.support import faults


@pytest.fixture
def url(hub):
    hub.add("org/name", {NAME: DATA, "config.json": b"{}", "empty.txt": b""})
    return hub.plain_url("org/name")


@pytest.mark.parametrize("head", [*map(faults.status, (403, 405, 501)), faults.chunked()])
@pytest.mark.parametrize(
    "get",
    [
        faults.combine(),
        faults.ignore_range(),
        faults.gzip(),
        faults.no_content_range(),
        faults.header("Content-Type", "text/html"),
        faults.combine(faults.ignore_range(), faults.chunked()),
        faults.combine(faults.range_as_200(), faults.no_content_range()),
    ],
)
def test_a_get_finds_the_size_where_head_does_not(hub, url, head, get):
    expected = OpenedModel(url).stat()
    hub.fail(head, method="HEAD")
    hub.fail(get, times=None)
    assert OpenedModel(url).stat() == expected


def test_a_signed_url_gets_no_head_and_lends_its_query(hub, url):
    web = OpenedModel(f"{url}/{NAME}?X-Amz-Signature=a%2Fb")
    assert web.read() == DATA
    assert (web.stat("config.json").size, web.stat("empty.txt").size) == (2, 0)
    assert hub.requests[0].range == (0, 1)
    seen = {(request.method, request.target.partition("?")[2]) for request in hub.requests}
    assert seen == {("GET", "X-Amz-Signature=a%2Fb")}


def test_the_key_follows_the_query_but_not_its_signature(url):
    keys = [OpenedModel(f"{url}?{query}").stat().key for query in ("v=1", "v=1&token=a", "v=2")]
    assert keys[0] == keys[1] != keys[2]


def test_the_canonical_form_of_a_query_fetches_no_other_file(hub, url):
    with pytest.raises(UsageError, match="whole URL"):
        OpenedModel(str(OpenedModel(f"{url}?v=1").source)).stat()
    assert not hub.requests


def test_a_page_in_place_of_a_file(hub, url):
    hub.fail(faults.page(), times=None, method=None)
    assert OpenedModel(url).stat("config.json", required=False) is None
    with pytest.raises(TransientError, match="error page"):
        OpenedModel(url).stat()


def test_a_forbidden_file_is_absent_unless_required(hub, url):
    hub.fail(faults.status(403), times=None, method=None)
    assert OpenedModel(url).stat(required=False) is None
    with pytest.raises(AccessError, match=NAME):
        OpenedModel(url).stat()


def test_an_outage_is_not_an_absence(hub, url):
    hub.fail(faults.status(500), times=None, method=None)
    with pytest.raises(TransientError):
        OpenedModel(url).stat(required=False)


def test_a_file_with_no_validator_is_never_reused(tiny):
    web = OpenedModel(tiny(lambda request: (200, {}, DATA)).url)
    with pytest.warns(PreheatWarning, match="cannot be reused"):
        keys = {web.stat().key, web.stat().key}
    assert len(keys) == 2


def test_credentials_stay_with_their_host_and_out_of_logs(tiny, caplog):
    caplog.set_level(logging.DEBUG)
    other = tiny(serve_data)
    home = tiny(lambda request: (302, {"Location": f"{other.url}/file"}, b"moved"))
    web = OpenedModel(home.url.replace("//", "//me:p%40ss@") + "/a%2Bb.bin?token=SECRET")
    assert web.read(web.stat("a+b.bin")) == DATA
    assert {(path, sent["Authorization"]) for _, path, sent in home.requests} == {
        ("/a%2Bb.bin?token=SECRET", "Basic bWU6cEBzcw==")
    }
    assert {(path, sent["Authorization"]) for _, path, sent in other.requests} == {("/file", None)}
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda request: (302, {"Location": request.path}, b""), "loop"),
        (lambda request: (302, {"Location": "file:///a?sig=SECRET"}, b""), "not HTTP"),
        (lambda request: request.wfile.write(request.raw_requestline) and None, "not HTTP"),
        (lambda request: (500, {}, request.path.encode()), "500"),
    ],
)
def test_a_failure_never_shows_the_signature(tiny, answer, message):
    with pytest.raises(OriginError, match=message) as caught:
        OpenedModel(f"{tiny(answer).url}/{NAME}?sig=SECRET").stat()
    assert "SECRET" not in everything_in(caught.value)
