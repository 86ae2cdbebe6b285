"""What the hub, the clouds and HTTP are known to do, played by servers on loopback."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from preheat._errors import AccessError, OriginError, TransientError, UsageError
from preheat._origins import (
    aws,
    bucket_upload,
    open_origin,
    parse_destination,
    parse_source,
    upload,
)
from preheat._origins.server import Server
from tests.origins.helpers import (
    DATA,
    NAME,
    OpenedModel,
    everything_in,
    listed,
    serve_data,
    write_aws,
)
from tests.support import faults, models


@pytest.fixture
def bound_links(hub):
    """As the hub's CDN does, refuse a link for any range but the one that it was asked for with."""

    def bind(request, reply):
        if reply.status == 302 and (asked := request.headers["Range"]):
            reply.headers["Location"] += f"&range={quote(asked)}"

    def enforce(request, reply):
        if request.query.get("range", request.headers["Range"]) != request.headers["Range"]:
            return faults.status(403)(request, reply)
        return None

    hub.redirect = True
    hub.fail(bind, port="hub", method=None, times=None)
    hub.fail(enforce, port="cdn", times=None)


def resolves(hub):
    return [request.method for request in hub.requests if "/resolve/" in request.path]


def test_links_that_are_bound_to_a_range_do_not_use_up_the_quota(hub, bound_links):
    hub.add("org/name", {NAME: DATA, "other.safetensors": DATA[::-1]})
    opened = OpenedModel("org/name", hf_token="SECRET")
    first, second = opened.list()
    assert opened.read(first, 0, 9) == DATA[:9]
    with ThreadPoolExecutor(8) as pool:
        for file, data in ((first, DATA), (second, DATA[::-1])):
            reads = [pool.submit(opened.read, file, at, at + 1) for at in range(32)]
            assert b"".join(read.result() for read in reads) == data[:32]
    assert resolves(hub) == ["GET", "HEAD", "HEAD"]
    at_cdn = {(r.method, r.headers["Authorization"]) for r in hub.requests if r.port == "cdn"}
    assert at_cdn == {("GET", None)}


def test_a_pull_works_through_bound_links(hub, bound_links, cache):
    files = models.llama()
    hub.add("org/name", files)
    folder = cache.pull("org/name")
    assert {path: (folder / path).read_bytes() for path in files} == files


def test_a_mirror_that_refuses_head_still_renews_its_links(hub):
    hub.add("org/name", {NAME: DATA})
    hub.redirect = True
    hub.fail(faults.status(405), method="HEAD", port="hub", times=None)
    opened = OpenedModel("org/name")
    assert opened.read() == DATA
    hub.expire_links()
    assert opened.read(end=9) == opened.read(end=9) == DATA[:9]
    assert resolves(hub) == ["GET", "HEAD", "GET"]


@pytest.mark.parametrize(
    ("quota", "seconds"),
    [
        ('"api";r=499;t=280', None),
        ('"api"; r=0; t=55', 55),
        ('"day";r=90;t=80000, "minute";r=0;t=9, "hour";r=0;t=70', 70),
        ("limit=100, remaining=0, reset=5", 5),
        ("limit=100, remaining=10, reset=5", None),
    ],
)
def test_only_a_spent_quota_is_waited_for(hub, quota, seconds):
    hub.fail(faults.status(429, headers={"RateLimit": quota}), path="*", times=None)
    for token in (None, "token"):
        with pytest.raises(TransientError) as caught:
            OpenedModel("org/name", hf_token=token)
        assert caught.value.retry_after == seconds
        assert ("HF_TOKEN" in str(caught.value)) == (token is None)


def test_a_spent_download_allowance_is_named(hub):
    hub.add("org/name", {NAME: DATA})
    hub.fail(faults.status(402, headers={"X-Error-Code": "EgressLimitReached"}))
    with pytest.raises(AccessError, match="download allowance"):
        OpenedModel("org/name").read()


@pytest.mark.parametrize("status", [100, 102, 103])
def test_interim_replies_are_skipped(tiny, status):
    def hinting(request):
        request.wfile.write(b"HTTP/1.1 %d Wait\r\nLink: </a>\r\n\r\n" % status * 2)
        ports.add(request.client_address)
        return serve_data(request)

    ports = set()
    assert OpenedModel(tiny(hinting).url).read() == DATA
    assert len(ports) == 1


def test_endless_interim_replies_are_a_failure(tiny):
    server = tiny(lambda request: request.wfile.write(b"HTTP/1.1 103 Wait\r\n\r\n" * 99) and None)
    with pytest.raises(TransientError, match="not HTTP"):
        OpenedModel(server.url).stat()


@pytest.mark.parametrize("label", ["aws-chunked", "UTF-8", "identity, aws-chunked"])
def test_an_encoding_that_changes_no_byte_is_ignored(tiny, label):
    def labelled(request):
        status, headers, body = serve_data(request)
        return status, headers | {"Content-Encoding": label}, body

    web = OpenedModel(tiny(labelled).url)
    assert web.read(web.stat(), 7, 99) == DATA[7:99]


def test_an_object_that_is_stored_compressed_is_named(minio):
    packed = gzip.compress(DATA)
    minio.server.client.put_object(Bucket=minio.name, Key=NAME, Body=packed, ContentEncoding="gzip")
    for end in (100, None):
        with pytest.raises(OriginError, match="stored compressed") as caught:
            OpenedModel(minio.url).read(end=end)
        assert not isinstance(caught.value, TransientError)


@pytest.fixture
def store(tiny, monkeypatch):
    """One tiny server at every cloud's endpoint."""
    server = tiny(serve_data)
    for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"):
        monkeypatch.setenv(name, server.url)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    return server


def test_an_object_that_gcs_unpacks_is_named(store):
    def unpacking(request):
        head = b"HTTP/1.1 200 OK\r\nx-goog-stored-content-encoding: gzip\r\nConnection: close\r\n"
        request.wfile.write(head + b'ETag: W/"1"\r\nLast-Modified: 1 Jan 2024 00:00 GMT\r\n\r\n')

    opened = OpenedModel("gs://b")
    file = opened.stat()
    store.answer = unpacking
    for attempt in (opened.stat, lambda: opened.read(file)):
        with pytest.raises(OriginError, match="stored compressed"):
            attempt()


@pytest.mark.parametrize(
    ("scheme", "status", "code", "detail", "error", "message"),
    [
        ("s3", 403, "InvalidObjectState", "", OriginError, "archived"),
        ("s3", 403, "RequestTimeTooSkewed", "", AccessError, "clock"),
        ("s3", 403, "AccessDenied", "to perform: kms:Decrypt", AccessError, "KMS key"),
        ("s3", 400, "KMS.DisabledException", "", AccessError, "KMS key"),
        ("s3", 403, "AccessDenied", "", AccessError, "AWS_REQUEST_PAYER"),
        ("gs", 400, "UserProjectMissing", "", AccessError, "requester pays"),
        ("az", 409, "BlobArchived", "", OriginError, "archived"),
        ("az", 409, "PublicAccessNotPermitted", "", AccessError, "AZURE_STORAGE"),
        ("az", 403, "AuthenticationFailed", "Signed expiry time", AccessError, "has expired"),
        ("az", 403, "AuthenticationFailed", "Request date header too old", AccessError, "clock"),
    ],
)
def test_a_refusal_names_its_cause(store, scheme, status, code, detail, error, message):
    opened = OpenedModel(f"{scheme}://b")
    file = opened.stat()
    body = f"<Error><Code>{code}</Code><Message>{detail} SECRET</Message></Error>".encode()
    store.answer = lambda request: (status, {}, body)
    with pytest.raises(error, match=message) as caught:
        opened.read(file)
    assert not isinstance(caught.value, TransientError)
    assert "SECRET" not in everything_in(caught.value)


def test_an_azure_container_with_public_blobs_is_read_by_name(store, monkeypatch, cache):
    def public_blobs(request):
        name = request.path.removeprefix("/b/")
        if name in files:
            return serve_data(request, files[name])
        return 404, {}, b"<Error><Code>ResourceNotFound</Code></Error>"

    files = models.llama()
    store.answer = public_blobs
    monkeypatch.setenv("AZURE_SKIP_SIGNATURE", "true")
    assert (cache.pull("az://b") / "config.json").read_bytes() == files["config.json"]
    assert all(sent["x-ms-version"] for _, _, sent in store.requests)


def test_the_folders_of_a_hierarchical_namespace_are_no_files(store):
    row = (
        "<Blob><Name>{}</Name><Properties><Last-Modified>Mon, 01 Jan 2024 00:00:00 GMT"
        "</Last-Modified><Etag>0x1</Etag><ResourceType>{}</ResourceType><Content-Length>0"
        "</Content-Length><Content-Type>a/b</Content-Type></Properties></Blob>"
    )
    rows = row.format("v1.0", "directory") + row.format("a.json", "file")
    page = f"<EnumerationResults><Blobs>{rows}</Blobs></EnumerationResults>".encode()
    store.answer = lambda request: (200, {}, page)
    assert [(file.path, file.etag) for file in OpenedModel("az://b").list()] == [
        ("a.json", '"0x1"')
    ]


@pytest.mark.parametrize("page", [0, 1])
def test_one_error_page_does_not_cut_a_listing_short(store, page):
    def pages(request):
        if len(store.requests) == page + 1:
            return 200, {}, b"<html><body>Try again</body></html>"
        if "continuation-token" in request.path:
            return listed("c")
        more = b"<NextContinuationToken>2</NextContinuationToken></List"
        return 200, {}, listed("a", "b")[2].replace(b"</List", more)

    store.answer = pages
    with pytest.raises(TransientError, match="error page"):
        OpenedModel("s3://b").list()
    assert OpenedModel("s3://b").paths() == ["a", "b", "c"]


def test_the_requester_may_pay(store, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    assert OpenedModel("s3://b").read() == DATA
    assert [sent["x-amz-request-payer"] for _, _, sent in store.requests] == ["requester"] * 2


def test_keys_that_were_renewed_in_their_file_are_read_again(store, monkeypatch):
    def issue(key):
        def answer(request):
            if key in request.path + request.headers.get("Authorization", ""):
                return serve_data(request)
            return 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"

        write_aws("credentials", f"[default]\naws_access_key_id={key}\naws_secret_access_key=s\n")
        store.answer = answer

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    issue("FIRST")
    opened = OpenedModel("s3://b")
    file = opened.stat()
    assert opened.read(file) == DATA
    issue("SECOND")
    assert opened.read(file) == opened.read(file) == DATA


@pytest.mark.parametrize(
    ("options", "url"),
    [
        ([], "https://s3.us-east-1.amazonaws.com/b"),
        (["use_fips_endpoint"], "https://b.s3-fips.us-east-1.amazonaws.com"),
        (["use_dualstack_endpoint"], "https://s3.dualstack.us-east-1.amazonaws.com/b"),
    ],
)
def test_aws_options_choose_the_endpoint(monkeypatch, options, url):
    """Only the settings are read: no request is made."""
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    write_aws("config", "[default]\n" + "".join(f"{name} = true\n" for name in options))
    assert aws.S3Access("b").url == url


def test_an_upload_past_the_count_of_parts_leaves_nothing(minio, monkeypatch):
    monkeypatch.setattr(bucket_upload, "PART_SIZE", 5 << 20)
    monkeypatch.setitem(bucket_upload.MAX_PARTS, "s3", 2)
    with pytest.raises(UsageError, match="limit of 10,485,760 bytes"):
        upload(parse_destination(minio.url), NAME, [bytes(5 << 20)] * 3)
    assert OpenedModel(minio.url).paths() == []
    assert not minio.server.client.list_multipart_uploads(Bucket=minio.name).get("Uploads")


def test_a_versioned_bucket_gives_its_current_objects(minio):
    client, state = minio.server.client, {"Status": "Enabled"}
    client.put_bucket_versioning(Bucket=minio.name, VersioningConfiguration=state)
    minio.put({NAME: DATA[::-1], "gone.json": b"{}"})
    minio.put({NAME: DATA})
    client.delete_object(Bucket=minio.name, Key="gone.json")
    opened = OpenedModel(minio.url)
    assert opened.list() == [opened.stat()]
    assert opened.read() == DATA


def test_a_container_endpoint_with_no_token_file_gives_keys(store, tiny, monkeypatch):
    keys = {"AccessKeyId": "LENT", "SecretAccessKey": "s", "Token": "t"}
    body = json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}).encode()
    agent = tiny(lambda request: (200, {}, body))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{agent.url}/keys")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "word")
    assert OpenedModel("s3://b").read() == DATA
    assert "Credential=LENT" in store.requests[-1][2]["Authorization"]
    assert [sent["Authorization"] for _, _, sent in agent.requests] == ["word"]


def test_gcs_is_listed_and_read_by_its_xml_api(gcs, monkeypatch):
    source = gcs.put({NAME: DATA, "config.json": b"{}"}, "m")
    monkeypatch.setenv("GOOGLE_BASE_URL", gcs.env["STORAGE_EMULATOR_HOST"])
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "token")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    opened = OpenedModel(source)
    assert opened.list() == [opened.stat("config.json"), opened.stat()]
    assert opened.read(opened.stat(), 7, 200_000) == DATA[7:200_000]


def test_json_that_is_nested_too_deeply_is_an_error(hub, monkeypatch):
    hub.fail(faults.status(200, body=b'{"x":' + b"[" * 60_000), path="*", times=None)
    with pytest.raises(OriginError, match="does not answer as a Preheat server"):
        Server(hub.url, "", {}).check(60)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", hub.url)
    with pytest.raises(TransientError, match="error page"):
        open_origin(parse_source("gs://bucket/m")).list("", recursive=True, timeout=60)
