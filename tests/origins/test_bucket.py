"""Every endpoint here is on loopback, and so is every metadata service."""

import json
import threading
from datetime import UTC, datetime, timedelta

import pytest

from preheat._errors import (
    AccessError,
    ChangedError,
    FormatError,
    NotFoundError,
    OriginError,
    TransientError,
    UsageError,
)
from preheat._origins import base
from tests.origins.helpers import (
    DATA,
    NAME,
    OpenedModel,
    drain,
    everything_in,
    in_child,
    listed,
    serve_data,
    write_aws,
)
from tests.support.buckets import ACCESS_KEY, AZURE_ACCOUNT, AZURE_KEY, SECRET_KEY
from tests.support.servers import Nginx

KEYS = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"


@pytest.fixture
def env(monkeypatch):
    """Sets variables, or unsets those given as None."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.delenv(name, False) if value is None else monkeypatch.setenv(
                name, str(value)
            )

    return change


@pytest.fixture
def no_keys(env):
    return lambda: env(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)


@pytest.fixture
def s3(tiny, env):
    """`s3(answer)` puts a tiny server at the S3 endpoint."""

    def start(answer):
        server = tiny(answer)
        env(AWS_ENDPOINT_URL=server.url)
        return server

    return start


def test_a_listing_has_only_the_files_of_its_folder(minio):
    minio.put({"m/": b"", "m/void/": b"", "m/sub/": b"", "m/sub/a": b"", "m/b": b"", "m2/c": b"1"})
    assert OpenedModel(f"{minio.url}/m").paths() == ["b", "sub/a"]
    assert OpenedModel(f"{minio.url}/m").paths(recursive=False) == ["b"]
    assert OpenedModel(f"{minio.url}/absent").paths() == []


def test_markers_as_s3_lists_them_are_skipped(s3):
    keys = listed("m/", "m/sub/", "m/sub/a", "m/void/")
    s3(lambda request: keys if request.command == "GET" else (404, {}, b""))
    assert OpenedModel("s3://b/m").paths() == ["sub/a"]


@pytest.mark.parametrize("recursive", [True, False])
def test_a_listing_follows_its_pages_up_to_the_limit(s3, monkeypatch, recursive):
    def pages(request):
        if "continuation-token=2" in request.path:
            return listed("c")
        more = b"<NextContinuationToken>2</NextContinuationToken></List"
        return 200, {}, listed("a", "b")[2].replace(b"</List", more)

    s3(pages)
    assert OpenedModel("s3://b").paths(recursive) == ["a", "b", "c"]
    monkeypatch.setattr(base, "MAX_FILES", 2)
    with pytest.raises(FormatError, match="more than 2 files"):
        OpenedModel("s3://b").list(recursive)


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (listed("m/../x"), FormatError, "outside"),
        (listed("m/a\\b"), FormatError, "outside"),
        ((200, {}, b"<html><body>Sign in</body></html>"), TransientError, "error page"),
        ((503, {}, b"<Error><Code>SlowDown</Code>SECRET</Error>"), TransientError, "SlowDown"),
        ((400, {}, b"<Error><Code>ExpiredToken</Code>SECRET</Error>"), AccessError, "Expired"),
        (None, TransientError, "s3://b/m"),
    ],
)
def test_a_failed_listing_is_asked_once_and_scrubbed(s3, answer, error, message):
    server = s3(lambda request: answer)
    with pytest.raises(error, match=message) as caught:
        OpenedModel("s3://b/m").list()
    assert "SECRET" not in everything_in(caught.value)
    assert sum("list-type" in path for _, path, _ in server.requests) == 1


def test_a_missing_bucket_and_wrong_keys_are_named(minio, env):
    with pytest.raises(NotFoundError, match="no such bucket"):
        OpenedModel("s3://no-such-bucket").list()
    opened = OpenedModel(minio.put({NAME: DATA}))
    file = opened.stat()
    env(AWS_SECRET_ACCESS_KEY="wrong")
    for attempt in (OpenedModel(minio.url).list, lambda: OpenedModel(minio.url).read(file)):
        with pytest.raises(AccessError, match="AWS_PROFILE") as caught:
            attempt()
        assert "X-Amz" not in everything_in(caught.value)


def test_a_deleted_object_is_a_change(minio):
    opened = OpenedModel(minio.put({NAME: DATA}))
    file = opened.stat()
    minio.server.client.delete_object(Bucket=minio.name, Key=NAME)
    with pytest.raises(ChangedError):
        opened.read(file)


def test_a_public_bucket_needs_no_credentials(minio, env, no_keys):
    source = minio.put({NAME: DATA})
    env(AWS_NO_SIGN_REQUEST="YES")
    with pytest.raises(AccessError, match="No credentials were used"):
        OpenedModel(source).list()
    everyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:*"}
    everyone["Resource"] = [f"arn:aws:s3:::{minio.name}", f"arn:aws:s3:::{minio.name}/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [everyone]})
    minio.server.client.put_bucket_policy(Bucket=minio.name, Policy=policy)
    assert OpenedModel(source).read() == DATA
    env(AWS_NO_SIGN_REQUEST=None)
    no_keys()
    assert OpenedModel(source).paths() == [NAME]


def test_a_profile_gives_keys_and_the_endpoint(minio, env, no_keys):
    source = minio.put({NAME: DATA})
    no_keys()
    write_aws("credentials", f"[work]\n{KEYS}")
    write_aws("config", f"[profile work]\nendpoint_url = {minio.server.url}\n")
    env(AWS_PROFILE="wrok")
    with pytest.raises(UsageError, match="no AWS profile 'wrok'"):
        OpenedModel(source).stat()
    env(AWS_PROFILE="work", AWS_ENDPOINT_URL=None, AWS_SESSION_TOKEN="stray")
    opened = OpenedModel(source)
    assert opened.origin.host in minio.server.url
    assert opened.read() == DATA


def test_a_profile_that_runs_a_program_goes_through_botocore(minio, no_keys, tmp_path):
    source = minio.put({NAME: DATA})
    no_keys()
    keys = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    write_aws("config", f"[default]\ncredential_process = cat {tmp_path}/keys.json\n")
    assert OpenedModel(source).read() == DATA


def test_bad_settings_are_named_and_not_echoed(env):
    env(AZURE_STORAGE_ACCOUNT_KEY="SECRET!", STORAGE_EMULATOR_HOST=None)
    env(GOOGLE_SERVICE_ACCOUNT_KEY='{"private_key": SECRET')
    write_aws("credentials", "SECRET\n")
    for source in ("s3://b", "gs://b", "az://b"):
        with pytest.raises(UsageError) as caught:
            OpenedModel(source).stat()
        assert "SECRET" not in everything_in(caught.value)


def test_the_endpoint_for_s3_wins(minio, env, nowhere):
    env(AWS_ENDPOINT_URL=nowhere, AWS_ENDPOINT_URL_S3=f"{minio.server.url}/")
    assert OpenedModel(minio.put({NAME: DATA})).read() == DATA


@pytest.mark.parametrize("status", [301, 400])
def test_a_wrong_region_is_mended(s3, status):
    def in_europe(request):
        if "eu-west-3" in request.path + request.headers.get("Authorization", ""):
            return serve_data(request)
        return status, {"X-Amz-Bucket-Region": "eu-west-3"}, b""

    server = s3(in_europe)
    assert OpenedModel("s3://b").read() == DATA
    assert "eu-west-3" in server.requests[-1][2]["Authorization"]


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_metadata_service_is_asked_only_where_allowed(tiny, env, no_keys, scheme):
    metadata, store = tiny(lambda request: (404, {}, b"")), tiny(serve_data)
    address = metadata.url.removeprefix("http://")
    no_keys()
    env(AWS_ENDPOINT_URL=store.url, AWS_METADATA_ENDPOINT=metadata.url)
    env(GOOGLE_BASE_URL=store.url, GCE_METADATA_HOST=address, GCE_METADATA_IP=address)
    env(STORAGE_EMULATOR_HOST=None, GOOGLE_SERVICE_ACCOUNT_KEY=None, AZURE_STORAGE_ACCOUNT_KEY=None)
    env(AZURE_STORAGE_ENDPOINT=store.url, IDENTITY_ENDPOINT=metadata.url)
    assert OpenedModel(f"{scheme}://b").read() == DATA
    assert not metadata.requests
    env(AWS_EC2_METADATA_DISABLED=None)
    assert OpenedModel(f"{scheme}://b").read() == DATA
    assert metadata.requests
    assert not any("Authorization" in sent for _, _, sent in store.requests)


@pytest.fixture
def google(tiny, env, nowhere):
    """A GCS that is given a token."""
    server = tiny(serve_data)
    env(STORAGE_EMULATOR_HOST=None, GOOGLE_SERVICE_ACCOUNT_KEY=None)
    env(GOOGLE_BASE_URL=server.url, GOOGLE_BEARER_TOKEN="token", HTTPS_PROXY=nowhere)
    return server


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_read_with_a_token_is_exact_and_pinned(google):
    opened = OpenedModel("gs://b")
    file = opened.stat()
    assert opened.read(file, 7, 200_000) == DATA[7:200_000]
    assert google.requests[-1][2]["Authorization"] == "Bearer token"
    assert in_child(lambda: opened.read() == DATA)
    google.answer = lambda request: serve_data(request, etag='"2"')
    with pytest.raises(ChangedError):
        opened.read(file)


def test_a_service_account_signs_its_own_token(google, env, tmp_path):
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa
    from google.auth import jwt

    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    account = {"type": "service_account", "client_email": "a@b.test", "private_key_id": "1"}
    (tmp_path / "key.json").write_text(json.dumps(account | {"private_key": pem.decode()}))
    env(GOOGLE_BEARER_TOKEN=None, GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "key.json")
    assert OpenedModel("gs://b").read() == DATA
    token = google.requests[-1][2]["Authorization"].removeprefix("Bearer ")
    public = key.public_key().public_bytes(forms.Encoding.PEM, forms.PublicFormat.PKCS1)
    claims = jwt.decode(token, public)
    assert (claims["iss"], claims["scope"].rpartition("/")[2]) == ("a@b.test", "cloud-platform")


def test_a_stalled_read_times_out_or_is_aborted(google):
    def stall(request):
        status, headers, body = serve_data(request)
        return status, headers | {"Content-Length": len(body)}, body[:100]

    opened = OpenedModel("gs://b")
    file = opened.stat()
    google.answer = stall
    with pytest.raises(TransientError, match="timed out"):
        drain(opened.ask(file, timeout=1))
    reply = opened.ask(file, timeout=3600)
    threading.Timer(0.1, reply.abort).start()
    with pytest.raises(TransientError, match="stopped"):
        drain(reply)


def test_a_private_authority_needs_its_bundle(tmp_path, env):
    with Nginx(tmp_path / "nginx", tls=True) as server:
        server.put({NAME: DATA}, "b")
        env(AWS_ENDPOINT_URL=server.url)
        with pytest.raises(OriginError, match="not trusted") as caught:
            OpenedModel("s3://b").stat()
        assert not isinstance(caught.value, TransientError)
        env(AWS_CA_BUNDLE=server.ca)
        assert OpenedModel("s3://b").read() == DATA


def test_a_bucket_is_reached_through_a_proxy(tiny, env):
    proxy = tiny(serve_data)
    env(HTTP_PROXY=proxy.url)
    assert OpenedModel("s3://b").read() == DATA
    assert [method for method, _, _ in proxy.requests] == ["HEAD", "GET"]


@pytest.mark.parametrize("secret", ["AccountKey", "SharedAccessSignature"])
def test_an_azure_connection_string(azure, env, secret):
    from azure.storage.blob import generate_container_sas

    source = azure.put({NAME: DATA})
    until = datetime.now(UTC) + timedelta(hours=1)
    sas = generate_container_sas(AZURE_ACCOUNT, azure.name, AZURE_KEY, None, "rl", until)
    value = AZURE_KEY if secret == "AccountKey" else sas
    endpoint = azure.env["AZURE_STORAGE_ENDPOINT"]
    env(AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint={endpoint};{secret}={value};")
    env(
        AZURE_STORAGE_ACCOUNT_NAME=None, AZURE_STORAGE_ACCOUNT_KEY=None, AZURE_STORAGE_ENDPOINT=None
    )
    assert OpenedModel(source).paths() == [NAME]
    assert OpenedModel(f"abfss://{azure.name}@{AZURE_ACCOUNT}.dfs.core.windows.net").read() == DATA
