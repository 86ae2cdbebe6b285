"""Whom the clouds' requests are made as. Every service that gives credentials is on loopback."""

import json
import os
import re
import ssl
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
import trustme

import preheat
from preheat._origins import clouds
from tests.origins.helpers import NAME, everything_in, in_child, serve_data, write_aws
from tests.support import models, wire

WEIGHTS = models.llama()[NAME]
SOON = (datetime.now(UTC) + timedelta(hours=2)).strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.fixture
def env(monkeypatch, nowhere):
    """Sets variables. The usual credentials are gone, and no https request can get out."""
    for name in (
        *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_ACCOUNT_KEY"),
        *("GOOGLE_SERVICE_ACCOUNT_KEY", "STORAGE_EMULATOR_HOST"),
    ):
        monkeypatch.delenv(name)

    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    change(HTTPS_PROXY=nowhere, AWS_EC2_METADATA_SERVICE_ENDPOINT=nowhere)
    return change


@pytest.fixture
def store(tiny, env):
    """At every cloud's endpoint. It serves the weights to a request that `allows` passes."""

    def answer(request):
        if not server.allows(request):
            return server.refusal, {}, b""
        return serve_data(request, WEIGHTS) if request.path.endswith(NAME) else (404, {}, b"")

    server = tiny(answer)
    server.refusal = 403
    env(AWS_ENDPOINT_URL_S3=server.url, GOOGLE_BASE_URL=server.url)
    env(AZURE_STORAGE_ENDPOINT=server.url)
    return server


def only(text):
    return lambda request: text in request.path + request.headers.get("Authorization", "")


def loads(source):
    return (preheat.Cache().pull(f"{source}/{NAME}") / NAME).read_bytes() == WEIGHTS


def as_json(**fields):
    return 200, {"Content-Type": "application/json"}, json.dumps(fields).encode()


def form_of(request):
    return dict(parse_qsl(request.body.decode()))


def is_signed_by(request, key, secret, service):
    """Whether botocore would have given the request the signature that it has."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    given = request.headers["Authorization"]
    names = re.search(r"SignedHeaders=([^,]+)", given)[1].split(";")
    url = f"http://{request.headers['Host']}{request.path}"
    copy = AWSRequest(request.command, url, {name: request.headers[name] for name in names})
    copy.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = S3SigV4Auth(Credentials(key, secret), service, "us-east-1")
    right = signer.signature(signer.string_to_sign(copy, signer.canonical_request(copy)), copy)
    is_covered = all(name.lower() in names for name in request.headers if "amz" in name.lower())
    return is_covered and f"={key}/" in given and given.endswith(f"Signature={right}")


def test_a_role_from_the_platform_comes_before_a_profiles_keys(store, tiny, env, tmp_path):
    def sts(request):
        assert form_of(request)["WebIdentityToken"] == "proof"
        keys = "<AccessKeyId>ROLE</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
        keys += f"<SessionToken>t</SessionToken><Expiration>{SOON}</Expiration>"
        result = "AssumeRoleWithWebIdentityResult"
        return 200, {}, f"<R><{result}><Credentials>{keys}</Credentials></{result}></R>".encode()

    service = tiny(sts)
    (tmp_path / "token").write_text("proof")
    write_aws("credentials", "[default]\naws_access_key_id=FILE\naws_secret_access_key=s\n")
    env(AWS_WEB_IDENTITY_TOKEN_FILE=tmp_path / "token", AWS_ENDPOINT_URL_STS=service.url)
    env(AWS_ROLE_ARN="arn:aws:iam::123456789012:role/reader")
    store.allows = only("ROLE")
    assert loads("s3://b")
    assert loads("s3://c")
    assert len(service.requests) == 1
    assert all(sent["X-Amz-Security-Token"] == "t" for _, _, sent in store.requests)
    env(AWS_ACCESS_KEY_ID="VARIABLE", AWS_SECRET_ACCESS_KEY="s")
    store.allows = lambda request: is_signed_by(request, "VARIABLE", "s", "s3")
    assert loads("s3://d/é +%41")


def test_a_profiles_program_comes_before_keys_in_its_config(store, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "PROGRAM", "SecretAccessKey": "s"}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    lines = "aws_access_key_id=CONFIG\naws_secret_access_key=s\ncredential_process"
    write_aws("config", f"[default]\n{lines} = cat {tmp_path}/keys.json\n")
    store.allows = only("PROGRAM")
    assert loads("s3://b")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_instances_role_comes_last_and_serves_a_forked_child(store, tiny, env):
    def metadata(request):
        if request.command == "PUT":
            return 200, {}, b"session"
        if request.headers["X-Aws-Ec2-Metadata-Token"] != "session":
            return 401, {}, b""
        if request.path.endswith("/"):
            return 200, {}, b"role"
        return as_json(AccessKeyId="INSTANCE", SecretAccessKey="s", Token="t", Expiration=SOON)

    env(AWS_EC2_METADATA_SERVICE_ENDPOINT=tiny(metadata).url, AWS_EC2_METADATA_DISABLED="false")
    store.allows = only("INSTANCE")
    assert loads("s3://b")
    assert in_child(lambda: loads("s3://c"))


@pytest.mark.parametrize("option", ["", "AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT"])
def test_an_express_bucket_is_sought_where_the_sdk_seeks_it(tiny, env, option):
    import botocore.session

    bucket, proxy = "m--use1-az4--x-s3", tiny(lambda request: (403, {}, b""))
    env(AWS_ACCESS_KEY_ID="KEY", AWS_SECRET_ACCESS_KEY="s", HTTPS_PROXY=proxy.url)
    env(AWS_IGNORE_CONFIGURED_ENDPOINT_URLS="true", **({option: "true"} if option else {}))
    client = botocore.session.Session().create_client("s3")
    url = client.generate_presigned_url("create_session", {"Bucket": bucket})
    with pytest.raises(preheat.Error):
        loads(f"s3://{bucket}")
    assert {path for _, path, _ in proxy.requests} == {f"{urlsplit(url).hostname}:443"}


def test_an_express_bucket_is_read_in_a_session(store, env):
    def express(request):
        if "?session" not in request.path:
            return usual(request)
        if not is_signed_by(request, "KEY", "s", "s3express"):
            return 403, {}, b""
        keys = "<SessionToken>t+/=</SessionToken><SecretAccessKey>brief</SecretAccessKey>"
        return 200, {}, f"<Credentials>{keys}<AccessKeyId>SESSION</AccessKeyId>".encode()

    usual, store.answer = store.answer, express
    store.allows = lambda request: (
        request.headers["X-Amz-S3session-Token"] == "t+/="
        and "X-Amz-Security-Token" not in request.headers
        and is_signed_by(request, "SESSION", "brief", "s3express")
    )
    env(AWS_ACCESS_KEY_ID="KEY", AWS_SECRET_ACCESS_KEY="s", AWS_SESSION_TOKEN="the role's")
    assert loads("s3://m--use1-az4--x-s3")
    assert sum("?session" in path for _, path, _ in store.requests) == 1


@pytest.fixture
def federated(tiny, env, tmp_path):
    """A CI system that vouches for a job, and Google's services that take its word."""

    def answer(request):
        bearer = request.headers["Authorization"]
        if request.path == "/job" and bearer == "Bearer runner":
            return as_json(value="job's proof")
        if request.path == "/sts" and form_of(request).items() >= exchange.items():
            return as_json(access_token="federated", expires_in=3600)
        if request.path.endswith(":generateAccessToken") and bearer == "Bearer federated":
            return as_json(accessToken="impersonated", expireTime=SOON)
        return 400, {}, b'{"error": "invalid_grant", "error_description": "SECRET"}'

    def write(**changes):
        (tmp_path / "login.json").write_text(json.dumps(login | changes))
        env(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "login.json")

    server = tiny(answer)
    pool = "projects/1/locations/global/workloadIdentityPools/ci/providers/github"
    login = {"audience": f"//iam.googleapis.com/{pool}"}
    login["subject_token_type"] = "urn:ietf:params:oauth:token-type:jwt"
    exchange = login | {"subject_token": "job's proof"}
    exchange["grant_type"] = "urn:ietf:params:oauth:grant-type:token-exchange"
    login |= {"type": "external_account", "token_url": f"{server.url}/sts"}
    login["credential_source"] = {
        "url": f"{server.url}/job",
        "headers": {"Authorization": "Bearer runner"},
        "format": {"type": "json", "subject_token_field_name": "value"},
    }
    server.write = write
    return server


def test_googles_federated_login(store, federated):
    federated.write()
    store.allows = only("Bearer federated")
    assert loads("gs://b")
    assert [path for _, path, _ in federated.requests] == ["/job", "/sts"]


def test_a_login_that_is_made_after_a_refusal_is_taken_up(store, federated):
    federated.write()
    login = Path(os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS"))
    store.allows = only("Bearer federated")
    with pytest.raises(preheat.AccessError, match="No credentials were used"):
        loads("gs://b")
    (folder := Path.home() / ".config" / "gcloud").mkdir(parents=True)
    login.rename(folder / "application_default_credentials.json")
    assert loads("gs://b")


def test_googles_federated_login_as_a_service_account(store, federated, tiny, env, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    env(SSL_CERT_FILE=tmp_path / "ca.pem", NO_PROXY="127.0.0.1")
    iam = tiny(federated.answer, context)  # google-auth insists on TLS for this one.
    account = f"{iam.url}/serviceAccounts/a@b.test:generateAccessToken"
    federated.write(service_account_impersonation_url=account)
    store.allows = only("Bearer impersonated")
    assert loads("gs://b")


def test_a_federated_login_that_is_refused_is_named(store, federated):
    federated.write(audience="another")
    with pytest.raises(preheat.AccessError, match=r"login\.json gave no credentials") as caught:
        loads("gs://b")
    assert "SECRET" not in everything_in(caught.value)


@pytest.mark.parametrize(
    ("scheme", "header", "value"), [("gs", "Metadata-Flavor", "Google"), ("az", "Metadata", "true")]
)
def test_a_machines_token_is_renewed_once_it_is_refused(store, tiny, env, scheme, header, value):
    def metadata(request):
        if request.headers[header] != value:
            return 400, {}, b""
        return as_json(access_token=token, expires_in=3599 if scheme == "gs" else "3599")

    service = tiny(metadata)
    env(GCE_METADATA_HOST=service.url.removeprefix("http://"), IDENTITY_ENDPOINT=service.url)
    env(AWS_EC2_METADATA_DISABLED="false")
    store.refusal = 401
    for token in ("first", "second"):
        store.allows = only(f"Bearer {token}")
        assert loads(f"{scheme}://{token}")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_machines_token_is_not_asked_of_a_proxy(store, tiny, env, scheme):
    service = tiny(lambda request: as_json(access_token="own"))
    proxy = tiny(lambda request: as_json(access_token="the proxy's"))
    env(GCE_METADATA_HOST=service.url.removeprefix("http://"), IDENTITY_ENDPOINT=service.url)
    env(AWS_EC2_METADATA_DISABLED="false", IDENTITY_HEADER="SECRET")
    bypassed = store.url.removeprefix("http://")
    env(http_proxy=proxy.url, no_proxy=bypassed)
    store.allows = only("Bearer own")
    assert loads(f"{scheme}://b")
    assert not proxy.requests


def test_a_metadata_service_that_was_late_is_found(env, monkeypatch):
    env(AWS_EC2_METADATA_DISABLED="false")
    with wire.bind(0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert not clouds.has_metadata_service(url)
        listener.listen()
        monkeypatch.setattr(clouds, "_METADATA_MEMORY", 1e-9)
        assert clouds.has_metadata_service(url)


@pytest.mark.parametrize("proof", ["client_secret", "client_assertion"])
def test_an_azure_application_logs_in(store, tiny, env, tmp_path, proof):
    def entra(request):
        needed = {"client_id": "app", "grant_type": "client_credentials", proof: "proof"}
        needed["scope"] = "https://storage.azure.com/.default"
        if (
            request.path == "/tenant/oauth2/v2.0/token"
            and form_of(request).items() >= needed.items()
        ):
            return as_json(access_token="granted", expires_in=3599)
        return 401, {}, b'{"error": "invalid_client"}'

    (tmp_path / "token").write_text("proof")
    env(AZURE_AUTHORITY_HOST=tiny(entra).url, AZURE_TENANT_ID="tenant", AZURE_CLIENT_ID="other")
    if proof == "client_secret":
        env(AZURE_CLIENT_SECRET="proof")
    else:
        env(AZURE_FEDERATED_TOKEN_FILE=tmp_path / "token")
    store.allows = only("Bearer granted")
    with pytest.raises(preheat.AccessError, match="AZURE_CLIENT_ID"):
        loads("az://b")
    env(AZURE_CLIENT_ID="app")
    assert loads("az://b")


def test_azures_command_gives_a_token(store, env, tmp_path):
    token = json.dumps({"accessToken": "granted", "expires_on": int(time.time()) + 3600})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{token}'\n")
    (tmp_path / "az").chmod(0o755)
    env(AZURE_USE_AZURE_CLI="true", PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    store.allows = only("Bearer granted")
    assert loads("az://b")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_redirect_takes_no_credentials_along(store, tiny, env, scheme):
    env(AWS_ACCESS_KEY_ID="KEY", AWS_SECRET_ACCESS_KEY="s", AWS_SESSION_TOKEN="SECRET")
    env(GOOGLE_BEARER_TOKEN="SECRET", AZURE_STORAGE_TOKEN="SECRET")
    other, store.allows = tiny(store.answer), only("")
    store.answer = lambda request: (307, {"Location": other.url + request.path}, b"")
    assert loads(f"{scheme}://b")
    assert not any("SECRET" in str(sent) for _, _, sent in other.requests)


@pytest.mark.parametrize("failure", [(503, {}, b""), (200, {}, b"<Error></Error>")])
def test_an_upload_asks_again_for_what_failed(store, env, monkeypatch, failure):
    from preheat._origins import parse_destination, upload

    def answer(request):
        step = f"{request.command} {urlsplit(request.path).query}"
        steps.append(step)
        if step == "POST uploadId=7" and steps.count(step) == 1:
            return failure
        root = "CompleteMultipartUploadResult" if "=7" in step else "InitiateMultipartUploadResult"
        return 200, {"ETag": '"1"'}, f"<{root}><UploadId>7</UploadId></{root}>".encode()

    steps, store.answer = [], answer
    monkeypatch.setattr("preheat._origins.bucket_upload.PART_SIZE", 4)
    upload(parse_destination("s3://b"), NAME, [b"1234"])
    assert steps[1:] == ["POST uploads=", "PUT partNumber=1&uploadId=7", *["POST uploadId=7"] * 2]
