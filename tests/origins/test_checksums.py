"""A bucket's own checksum is checked when the whole of a file is fetched."""

import base64
import contextlib
import hashlib
import subprocess
import sys
import warnings
import zlib

import pytest
import urllib3
from awscrt import checksums

import preheat
from preheat._transfer.readers import Readers
from tests.origins.helpers import NAME, serve_data
from tests.support import faults, models
from tests.support.preheat_server import PreheatServer
from tests.support.scene import MB, stack

FILES = models.llama(shards=1)
WEIGHTS = FILES[NAME]
HOP_BY_HOP = ("content-length", "transfer-encoding", "connection", "date", "server")


@pytest.fixture
def relay(tiny, monkeypatch):
    """`relay(bucket)` stands before a bucket, and flips the weights' last byte `flips` times."""

    def start(bucket, flips=0):
        def answer(request):
            reply = pool.urlopen(
                request.command, request.path, headers=dict(request.headers), retries=False
            )
            headers = {k: v for k, v in reply.headers.items() if k.lower() not in HOP_BY_HOP}
            body = reply.data
            if request.command == "HEAD":
                headers["Content-Length"] = reply.headers.get("Content-Length", 0)
            elif server.flips and body.endswith(WEIGHTS[-64:]):
                server.flips -= 1
                body = body[:-1] + bytes([body[-1] ^ 1])
            return reply.status, headers, body

        pools.append(pool := urllib3.connection_from_url(bucket.server.url, maxsize=32))
        server = tiny(answer)
        server.flips = flips
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value.replace(bucket.server.url, server.url))
        return server

    pools = []
    yield start
    for pool in pools:
        pool.close()


@pytest.fixture(params=["CRC64NVME", "CRC32C", "CRC32", "SHA1", "SHA256", "gcs", "azure"])
def bucket(request):
    if request.param.islower():
        bucket = request.getfixturevalue(request.param)
        bucket.put(FILES)
        return bucket
    minio = request.getfixturevalue("minio")
    for path, data in FILES.items():
        put = minio.server.client.put_object
        put(Bucket=minio.name, Key=path, Body=data, ChecksumAlgorithm=request.param)
    return minio


def pull(source):
    return (preheat.Cache().pull(source) / NAME).read_bytes()


def heads(server):
    return [path for method, path, _ in server.requests if method == "HEAD"]


def test_a_byte_that_is_flipped_once_is_fetched_again(bucket, relay):
    server = relay(bucket, flips=1)
    assert pull(bucket.url) == WEIGHTS
    assert server.flips == 0
    server.requests.clear()
    assert pull(bucket.url) == WEIGHTS
    assert preheat.load(bucket.url, framework="numpy")
    assert len(server.requests) == 2  # A listing each.


def test_a_byte_that_is_always_flipped_is_an_error(bucket, relay):
    relay(bucket, flips=99)
    with pytest.raises(preheat.IntegrityError, match=rf"{NAME} has the (CRC|SHA-|MD5)"):
        preheat.load(bucket.url, framework="numpy")


def test_only_the_load_that_completes_a_file_asks_for_its_checksum(minio, relay):
    source = minio.put(FILES)
    server = relay(minio)
    preheat.load(source, layers=0, framework="numpy")
    assert not any(path.endswith(NAME) for path in heads(server))
    server.flips = 1
    assert pull(source) == WEIGHTS
    assert server.flips == 0
    assert sum(path.endswith(NAME) for path in heads(server)) == 1


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [("SHA256", "COMPOSITE"), ("CRC32C", "COMPOSITE"), ("CRC64NVME", "FULL_OBJECT")],
)
def test_an_upload_in_parts_raises_no_false_alarm(minio, algorithm, kind):
    data = bytes(range(256)) * (24 << 10)
    minio.put(FILES)
    client, field = minio.server.client, f"Checksum{algorithm}"
    where = {"Bucket": minio.name, "Key": "big.txt"}
    begun = client.create_multipart_upload(**where, ChecksumAlgorithm=algorithm, ChecksumType=kind)
    where["UploadId"], parts = begun["UploadId"], []
    for number, body in enumerate([data[: 5 << 20], data[5 << 20 :]], 1):
        sent = client.upload_part(
            **where, PartNumber=number, Body=body, ChecksumAlgorithm=algorithm
        )
        parts.append({"PartNumber": number, "ETag": sent["ETag"], field: sent[field]})
    client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts}, ChecksumType=kind)
    assert (preheat.Cache().pull(minio.url) / "big.txt").read_bytes() == data


def b64(digest):
    return base64.b64encode(digest).decode()


@pytest.fixture
def stating(tiny, monkeypatch):
    """`stating(headers, data)` is an S3 whose one object comes with these headers."""

    def start(headers, objects):
        def answer(request):
            if (data := objects.get(request.path.partition("?")[0])) is None:
                return 404, {}, b""
            status, usual, body = serve_data(request, data, f'"{"0" * 32}"')
            return status, usual | headers, body

        monkeypatch.setenv("AWS_ENDPOINT_URL", tiny(answer).url)

    return start


@pytest.mark.parametrize(
    "headers",
    [
        {"x-amz-server-side-encryption": "aws:kms"},  # Its ETag only looks like an MD5.
        {"x-amz-checksum-sha256": b64(bytes(32)) + "-3"},
        {"x-amz-checksum-crc32": b64(bytes(4)), "x-amz-checksum-type": "COMPOSITE"},
        {"x-ms-blob-type": "AppendBlob", "Content-MD5": b64(bytes(16))},
        {"x-ms-blob-type": "BlockBlob", "Content-MD5": b64(b"0" * 32)},
        {"x-goog-hash": "crc32c=not base64"},
    ],
)
def test_what_is_no_checksum_of_the_bytes_is_not_taken_for_one(stating, headers):
    stating(headers, {f"/b/{NAME}": WEIGHTS})
    assert pull(f"s3://b/{NAME}") == WEIGHTS


@pytest.mark.parametrize("status", [400, 501])
def test_a_store_may_not_know_the_question(tiny, monkeypatch, status):
    def answer(request):
        if "x-amz-checksum-mode" in request.headers:
            return status, {}, b""
        return serve_data(request, WEIGHTS) if request.path.endswith(NAME) else (404, {}, b"")

    monkeypatch.setenv("AWS_ENDPOINT_URL", tiny(answer).url)
    assert pull(f"s3://b/{NAME}") == WEIGHTS


def test_a_checksum_is_no_part_of_a_pinned_revision(stating):
    """Stores and scripts hold revisions that were made before checksums were read."""
    data = b"\x02\0\0\0\0\0\0\0{}"
    stating({"x-amz-checksum-crc32": b64(zlib.crc32(data).to_bytes(4))}, {f"/b/{NAME}": data})
    assert preheat.Cache().pull(f"s3://b/{NAME}@3a8d33a354ca7fbb035cac343af37cb5")


def test_a_server_checks_what_it_passes_on(minio, relay, tmp_path):
    put = minio.server.client.put_object
    put(Bucket=minio.name, Key=f"m/{NAME}", Body=WEIGHTS, ChecksumAlgorithm="CRC64NVME")
    origin = relay(minio, flips=1)
    with PreheatServer(tmp_path / "server", "--alias", f"acme={minio.url}/") as server:
        for _ in range(2):  # A reply that has begun can only be broken off.
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                body = server.get(f"/acme/m/resolve/main/{NAME}").data
                break
    assert (body == WEIGHTS, origin.flips) == (True, 0)


def test_the_quickest_checksum_is_the_one_that_is_computed(stating):
    md5 = b64(hashlib.md5(WEIGHTS).digest())
    stating({"x-goog-hash": f"md5={md5},crc32c={b64(bytes(4))}"}, {f"/b/{NAME}": WEIGHTS})
    with pytest.raises(
        preheat.IntegrityError, match=f"CRC32C hash {checksums.crc32c(WEIGHTS):08x}"
    ):
        pull(f"s3://b/{NAME}")


def test_files_with_one_crc_stay_two_files(stating):
    # Adding a multiple of its polynomial leaves a CRC as it is.
    tail = int.from_bytes(WEIGHTS[-5:], "little") ^ 0x1DB710641
    twin = WEIGHTS[:-5] + tail.to_bytes(5, "little")
    assert zlib.crc32(twin) == zlib.crc32(WEIGHTS)
    headers = {"x-amz-checksum-crc32": b64(zlib.crc32(twin).to_bytes(4))}
    stating(headers, {f"/a/{NAME}": WEIGHTS, f"/b/{NAME}": twin})
    assert (pull(f"s3://a/{NAME}"), pull(f"s3://b/{NAME}")) == (WEIGHTS, twin)


@pytest.mark.parametrize("fault", [faults.drop(), faults.shorter(), faults.flip()])
def test_a_crc_is_joined_from_cached_resumed_and_whole_requests(hub, monkeypatch, fault):
    data = models.checkpoint(tensors := stack(8, 3 * MB))[NAME]
    crc = f"crc32:{zlib.crc32(data):08x}"
    monkeypatch.setattr(
        Readers,
        "ask_checksums",
        lambda _, layouts, call: [
            setattr(layout, "checksums", [crc]) for layout in layouts if layout.file.path == NAME
        ],
    )
    hub.add("org/m", {NAME: data})
    preheat.load(source := f"{hub.plain_url('org/m')}/{NAME}", layers=2, framework="numpy")
    rule = hub.fail(fault, at=17 * MB)
    with warnings.catch_warnings(action="ignore"):
        models.assert_same(preheat.load(source, framework="numpy"), tensors)
    assert rule.hits == 1
    assert [found.level for found in preheat.Cache(offline=True).verify()] == ["file"]


def test_a_small_load_with_keys_in_the_environment_imports_no_sdk(minio):
    program = "import sys, preheat; preheat.Cache().pull(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program, minio.put(FILES)], text=True)
    assert not {"botocore", "awscrt", "google"} & set(loaded.split())
