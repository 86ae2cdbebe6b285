"""One suite for every origin."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from preheat._errors import ChangedError, NotFoundError, TransientError, UsageError
from preheat._origins import parse_destination, parse_source, upload
from tests.origins.helpers import DATA, NAME, OpenedModel, drain, in_child

ODD_NAME = "sub/é +#%41&=.bin"
FILES = {NAME: DATA, "config.json": b"{}", "empty": b"", ODD_NAME: b"odd bytes"}
WRITABLE = ["local", "minio", "gcs", "azure"]


@pytest.fixture(params=["hub", "cdn", "nginx", *WRITABLE])
def kind(request):
    return request.param


@pytest.fixture
def put(kind, request, tmp_path):
    """`put(files)` publishes them, and returns their source."""
    if kind in ("hub", "cdn"):
        hub = request.getfixturevalue("hub")
        hub.redirect = kind == "cdn"
        return lambda files: hub.add("org/name", files) and "hf://org/name"
    if kind != "local":
        server = request.getfixturevalue(kind)
        return lambda files: server.put(files, "models/one")

    def write(files):
        for path, content in files.items():
            (tmp_path / "one" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "draft").write_bytes(content)
            (tmp_path / "draft").replace(tmp_path / "one" / path)
        return str(tmp_path / "one")

    return write


def test_a_listing_has_every_file_as_stat_gives_it(put, kind):
    opened = OpenedModel(put(FILES))
    files = [opened.stat(path) for path in sorted(FILES)]
    assert [file.size for file in files] == [len(FILES[path]) for path in sorted(FILES)]
    assert len({file.key for file in files}) == len(FILES)
    assert opened.list() == (None if kind == "nginx" else files)
    top = [file for file in files if "/" not in file.path]
    assert opened.list(recursive=False) == (None if kind == "nginx" else top)


def test_a_reply_holds_just_the_range(put):
    opened = OpenedModel(put(FILES))
    file = opened.stat()
    for start, end in [(0, 1), (0, len(DATA)), (7, 200_001), (len(DATA) - 1, len(DATA))]:
        reply = opened.ask(file, start, end)
        assert (reply.start, reply.end, reply.sized) == (start, end, True)
        assert drain(reply) == DATA[start:end]
    assert opened.read(opened.stat(ODD_NAME)) == FILES[ODD_NAME]


def test_threads_read_at_once(put):
    opened = OpenedModel(put(FILES))
    file = opened.stat()
    with ThreadPoolExecutor(16) as pool:
        parts = pool.map(lambda at: opened.read(file, at, at + 10_000), range(0, len(DATA), 10_000))
    assert b"".join(parts) == DATA


def test_an_absent_file_is_an_error_only_if_required(put):
    opened = OpenedModel(put(FILES))
    assert opened.stat("absent.json", required=False) is None
    with pytest.raises(NotFoundError, match=r"absent\.json"):
        opened.stat("absent.json")


def test_a_replaced_file_is_never_read_as_the_old_one(put, kind):
    opened = OpenedModel(put(FILES))
    old = opened.stat()
    assert opened.read(old, 0, 10) == DATA[:10]
    again = OpenedModel(put(FILES | {NAME: DATA[::-1]}))
    if kind in ("hub", "cdn"):
        assert opened.read(old) == DATA
    else:
        with pytest.raises(ChangedError, match=NAME):
            opened.read(old, 10, 20)
    assert again.stat().key != old.key
    assert again.read() == DATA[::-1]


def test_a_key_stays_while_the_file_does(put):
    source = put(FILES)
    assert OpenedModel(source).stat() == OpenedModel(source).stat()


def test_an_aborted_or_abandoned_reply_spoils_no_other(put):
    opened = OpenedModel(put(FILES))
    file = opened.stat()
    reply = opened.ask(file)
    reply.abort()
    with pytest.raises(TransientError):
        drain(reply)
    opened.ask(file).close()
    reply = opened.ask(file, 5, 50)
    assert drain(reply) == DATA[5:50]
    reply.abort()
    assert opened.read(file) == DATA


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_child_can_read(put):
    source = put(FILES)
    opened = OpenedModel(source)

    def reads():
        return opened.read() == OpenedModel(source).read() == DATA

    assert reads()
    assert in_child(lambda: reads() and in_child(reads))
    assert reads()


def test_opening_an_origin_loads_no_network_library():
    program = """
import sys
from preheat._origins import open_origin, parse_source
for text in "org/name", "https://host/a.gguf", "s3://b/p", "gs://b/p", "az://b/p", ".":
    assert open_origin(parse_source(text)).host
print(*{"urllib3", "ssl", "botocore", "http.client"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


@pytest.mark.parametrize("kind", WRITABLE)
@pytest.mark.parametrize("count", [0, 1, 120])
def test_an_upload_may_reuse_its_buffer(put, count):
    def chunks():
        buffer = bytearray(DATA)
        for number in range(count):
            buffer[0] = number
            yield memoryview(buffer)

    folder = put({"config.json": b"{}"}) + "/new"
    upload(parse_destination(folder), ODD_NAME, chunks())
    opened = OpenedModel(folder)
    assert opened.paths() == [ODD_NAME]
    is_equal = opened.read(opened.stat(ODD_NAME)) == b"".join(map(bytes, chunks()))
    assert is_equal


@pytest.mark.parametrize("kind", WRITABLE)
@pytest.mark.parametrize("count", [1, 120])
def test_a_failed_upload_leaves_the_old_file(put, count):
    def chunks():
        yield from [DATA] * count
        raise OSError("the caller's own")

    folder = put({NAME: b"old"})
    with pytest.raises(OSError, match="the caller's own"):
        upload(parse_destination(folder), NAME, chunks())
    assert OpenedModel(folder).paths() == [NAME]
    assert OpenedModel(folder).read() == b"old"


def test_an_upload_goes_only_where_it_can_and_should(tmp_path):
    for text in ("hf://org/name", "https://host/folder/"):
        with pytest.raises(UsageError, match="Cannot write"):
            upload(parse_source(text), NAME, [])
    with pytest.raises(UsageError, match="inside"):
        upload(parse_destination(tmp_path / "out"), "../outside", [b"x"])
    assert "outside" not in os.listdir(tmp_path)
