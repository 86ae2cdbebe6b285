import hashlib
import json
import os
from pathlib import Path

import pytest

from preheat._errors import (
    AccessError,
    FormatError,
    NotFoundError,
    OriginError,
    TransientError,
    UsageError,
)
from preheat._origins import FileReader, base, hub_cache_file
from tests.origins.helpers import DATA, NAME, OpenedModel, drain, everything_in
from tests.support import faults
from tests.support.repos import git_id

FILES = {NAME: DATA, "config.json": b"{}"}
TREE = "/api/*/tree/*"


@pytest.fixture
def commit(hub):
    return hub.add("org/name", FILES)


def rows(*rows):
    return faults.status(200, body=json.dumps([{"type": "file", **row} for row in rows]).encode())


def test_a_pinned_commit_costs_no_request(hub, commit):
    assert OpenedModel(f"org/name@{commit}").revision == commit
    assert not hub.requests


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1"])
def test_a_revision_may_hold_slashes(hub, commit, revision):
    proposed = hub.add("org/name", FILES, "refs/pr/1")
    assert OpenedModel(f"org/name@{revision}").revision == proposed != commit


def test_files_carry_their_published_hashes_and_share_keys(hub, commit):
    config, weights = OpenedModel("org/name").list()
    assert (config.checksum, config.blob) == (f"git-sha1:{git_id(b'{}')}", git_id(b"{}"))
    assert weights.checksum == f"sha256:{hashlib.sha256(DATA).hexdigest()}"
    hub.add("other/name", {"renamed.bin": DATA})
    assert OpenedModel("other/name").list()[0].key == weights.key


def test_a_masked_hash_is_no_checksum(hub, commit):
    masked = {"size": 9, "oid": "a" * 40, "lfs": {"oid": "*" * 64, "size": 9}}
    hub.fail(rows({"path": "a.bin", **masked}, {"path": "b.bin", **masked}), path=TREE)
    one, two = OpenedModel("org/name").list()
    assert one.checksum == two.checksum == ""
    assert one.key != two.key


def test_a_listing_follows_its_pages_up_to_the_limit(hub, monkeypatch):
    paths = [f"part/{number:02}.json" for number in range(20)]
    hub.add("org/name", dict.fromkeys(paths, b""))
    hub.page_size = 3
    assert OpenedModel("org/name").paths() == paths
    hub.reset()
    monkeypatch.setattr(base, "MAX_FILES", 4)
    with pytest.raises(FormatError, match="more than 4 files"):
        OpenedModel("org/name").list()
    assert len(hub.requests) == 3


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (rows({"path": "../x", "size": 1}), FormatError, "outside"),
        (rows({"path": "/x", "size": 1}), FormatError, "outside"),
        (rows({"path": "x", "size": 1 << 60}), FormatError, "limit"),
        (rows({"path": "x"}), OriginError, "no size"),
        (faults.header("Link", '<?again>; rel="next"'), OriginError, "loop"),
        (faults.page(), TransientError, "error page"),
        (faults.status(200, body=b"{"), TransientError, "something else"),
        (faults.drop(), TransientError, "closed early"),
    ],
)
def test_a_bad_listing_is_refused(hub, commit, fault, error, message):
    hub.fail(fault, path=TREE, times=None)
    with pytest.raises(error, match=message):
        OpenedModel("org/name").list()


def test_a_signed_link_is_remembered_renewed_and_gets_no_token(hub, commit):
    hub.redirect = True
    opened = OpenedModel("org/name", hf_token="SECRET")
    file = opened.stat()
    hub.reset()
    for at in range(4):
        assert opened.read(file, at, at + 9) == DATA[at : at + 9]
        if at == 1:
            hub.expire_links()
    assert [request.status for request in hub.requests] == [302, 206, 206, 403, 302, 206, 206]
    tokens = {(request.port, request.headers["Authorization"]) for request in hub.requests}
    assert tokens == {("hub", "Bearer SECRET"), ("cdn", None)}


def test_a_refusing_cdn_is_not_taken_for_a_gate(hub, commit):
    hub.redirect = True
    hub.fail(faults.status(403), port="cdn", times=None)
    with pytest.raises(TransientError, match=NAME) as caught:
        OpenedModel("org/name").read()
    assert hub.signature not in everything_in(caught.value)


def test_a_renamed_repo_keeps_its_token(hub):
    def moved(request, reply):
        target = request.target.replace("old/name", "org/name")
        return faults.status(307, headers={"Location": target})(request, reply)

    hub.add("org/name", FILES, private="SECRET")
    hub.fail(moved, path="*old/name*", times=None)
    assert OpenedModel("old/name", hf_token="SECRET").read() == DATA


@pytest.mark.parametrize("coded", [True, False])
@pytest.mark.parametrize(
    ("text", "token", "error", "message"),
    [
        ("org/nmae", None, (NotFoundError, AccessError), "misspelt.*private.*hf auth login"),
        ("org/nmae", "SECRET", NotFoundError, "misspelt, or private"),
        ("org/private", None, (NotFoundError, AccessError), "private.*HF_TOKEN"),
        ("org/name@nope", None, NotFoundError, "no revision 'nope'"),
        (f"org/name@{'0' * 40}", None, NotFoundError, "no revision"),
        ("org/gated", None, AccessError, "gated. Ask for access at .*/org/gated.*hf auth login"),
        ("org/gated", "SECRET", AccessError, "gated.*whose account"),
    ],
)
def test_a_refusal_says_which_and_what_to_do(hub, commit, coded, text, token, error, message):
    hub.add("org/private", FILES, private="right")
    hub.add("org/gated", FILES, gated="right")
    if not coded:
        hub.fail(faults.header("X-Error-Code", None), path="*", times=None)
    with pytest.raises(error, match=message) as caught:
        OpenedModel(text, hf_token=token).read()
    assert "SECRET" not in everything_in(caught.value)


def test_a_missing_file_and_a_bad_token_are_named(hub, commit):
    hub.fail(faults.status(404))
    with pytest.raises(NotFoundError, match=f"no file {NAME}"):
        OpenedModel("org/name").read()
    hub.fail(faults.status(401), path="*", times=None)
    with pytest.raises(AccessError, match="refused the token"):
        OpenedModel("org/name", hf_token="old")
    with pytest.raises(UsageError, match="token") as caught:
        OpenedModel("org/name", hf_token="SECRET\nmore")
    assert "SECRET" not in everything_in(caught.value)


def test_tokens_are_looked_for_in_order(hub, commit, tmp_path, monkeypatch):
    def sent(**options):
        OpenedModel("org/name", **options)
        return hub.requests[-1].headers["Authorization"]

    monkeypatch.delenv("HF_HOME")
    assert sent() is None
    for name, value, path in [
        ("XDG_CACHE_HOME", "xdg", "xdg/huggingface/token"),
        ("HF_HOME", "hf", "hf/token"),
        ("HF_TOKEN_PATH", "saved", "saved"),
    ]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{name}\r\n", encoding="utf-8-sig")
        monkeypatch.setenv(name, str(tmp_path / value))
        assert sent() == f"Bearer {name}"
    for name in ("HUGGING_FACE_HUB_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, f" {name}\n")
        assert sent() == f"Bearer {name}"
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert (sent(), sent(hf_token="given")) == (None, "Bearer given")


def test_files_are_found_in_the_cache_of_huggingface_hub(hub, commit):
    import huggingface_hub

    opened = OpenedModel("org/name")
    assert hub_cache_file(opened.source, opened.stat()) is None
    cache = Path(os.environ["HF_HOME"], "hub")
    huggingface_hub.snapshot_download("org/name", cache_dir=cache, endpoint=hub.url)
    for file in opened.list():
        path = hub_cache_file(opened.source, file)
        assert (
            drain(FileReader(path).read("", file, 1, file.size, timeout=1)) == FILES[file.path][1:]
        )
        os.truncate(path, 1)
        assert hub_cache_file(opened.source, file) is None


@pytest.mark.real_hub
def test_the_real_hub():
    opened = OpenedModel("HuggingFaceTB/SmolLM2-135M-Instruct")
    files = {file.path: file for file in opened.list()}
    config = files["config.json"]
    assert config.checksum == f"git-sha1:{git_id(opened.read(config))}"
    assert opened.read(files[NAME], 8, 10) == b'{"'
