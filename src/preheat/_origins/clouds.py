"""Each cloud's own settings, turned into the way to reach a bucket.

Given no credentials, obstore asks the cloud's metadata service for some. It is left to do so only
where that is allowed and the service answers; otherwise requests go unsigned, for public buckets.
"""

import functools
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from preheat._errors import UsageError
from preheat._origins.runtime import Access, Fixed
from preheat._origins.settings import flag, path_setting, setting
from preheat._origins.urls import may_misread_password, place_of

METADATA_URL = "http://169.254.169.254"
# The service is on the same machine. Off a cloud, this wait comes before each first request.
_METADATA_TIMEOUT = 1.0
# Azurite's account, whose key obstore knows.
_EMULATOR_ACCOUNT = "devstoreaccount1"


def has_metadata_service(url: str) -> bool:
    return not flag("AWS_EC2_METADATA_DISABLED") and _answers(url)


@functools.cache
def _answers(url: str) -> bool:
    import socket

    if (place := place_of(url)) is None:
        return False
    try:
        socket.create_connection((place.host, place.port), _METADATA_TIMEOUT).close()
    except OSError:
        return False
    return True


def no_credentials(how: str) -> str:
    note = ""
    if flag("AWS_EC2_METADATA_DISABLED"):
        note = " (AWS_EC2_METADATA_DISABLED rules out the machine's own)"
    return f"No credentials were used{note}: {how}."


def endpoint_url(text: str, name: str, *, scheme: str = "https") -> str:
    """An endpoint that the user set, with a scheme and with no credential or trailing slash."""
    url = text if "://" in text else f"{scheme}://{text}"
    if (place := place_of(url)) is None or may_misread_password(url):
        raise UsageError(f"{name} is not a valid URL. Write it as https://host[:port].")
    return place.root + urlsplit(url).path.rstrip("/")


def gcs_endpoint() -> str:
    if emulator := setting("STORAGE_EMULATOR_HOST"):
        return endpoint_url(emulator, "STORAGE_EMULATOR_HOST", scheme="http")
    custom = setting("GOOGLE_BASE_URL")
    return endpoint_url(custom, "GOOGLE_BASE_URL") if custom else "https://storage.googleapis.com"


def gcs_access(bucket: str, *, metadata: bool) -> Access:
    endpoint = gcs_endpoint()
    # A key may name an endpoint of its own, so none is given unless the user set one.
    config = {"base_url": endpoint} if setting("GOOGLE_BASE_URL") else {}
    how = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
    advice = f"Check that the account may read and list the bucket, or {how}."
    access = functools.partial(Access, "GCSStore", bucket, f"{endpoint}/{bucket}")
    if not flag("GOOGLE_SKIP_SIGNATURE"):
        if token := setting("GOOGLE_BEARER_TOKEN"):
            return access(config, advice, Fixed.of(token=token), can_sign=False)
        files = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT")
        if setting("GOOGLE_SERVICE_ACCOUNT_KEY", *files):
            return access(config, advice)
        if saved := _gcs_login():
            login = saved.read_bytes()
            if re.search(rb'"type"\s*:\s*"(external_account|impersonated_)', login):
                raise UsageError(
                    f"{saved} holds a federated or impersonated login, which Preheat cannot use. "
                    "Set GOOGLE_BEARER_TOKEN to what `gcloud auth application-default "
                    "print-access-token` prints."
                )
            # A service account's key signs on this machine. A person's login cannot sign at all.
            can_sign = b'"private_key"' in login
            config["application_credentials"] = str(saved)
            return access(config, advice, can_sign=can_sign)
        host = setting("GCE_METADATA_HOST", "GCE_METADATA_IP")
        service = f"http://{host}" if host else METADATA_URL
        if metadata and not flag("NO_GCE_CHECK") and has_metadata_service(service):
            return access(config, advice, can_sign=False, uses_metadata=True)
    config["skip_signature"] = "true"
    return access(config, no_credentials(how), Fixed.of(token=""), plain_query="")


def _gcs_login() -> Path | None:
    folder = path_setting("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    named = path_setting("GOOGLE_APPLICATION_CREDENTIALS")
    path = named or os.path.join(folder, "application_default_credentials.json")
    if os.path.isfile(path) and os.access(path, os.R_OK):
        return Path(path)
    if named:
        raise UsageError(
            "GOOGLE_APPLICATION_CREDENTIALS names no file that can be read. Set it to the path of "
            "a key file."
        )
    return None


def _azure_account(bucket: str) -> tuple[str, str, dict[str, str]]:
    """The account, its endpoint, and the connection string's fields if it is for that account."""
    pairs = (part.partition("=") for part in setting("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs if value}
    if fields.get("usedevelopmentstorage", "").lower() == "true" or flag(
        "AZURE_STORAGE_USE_EMULATOR"
    ):
        root = setting("AZURITE_BLOB_STORAGE_URL") or "http://127.0.0.1:10000"
        root = endpoint_url(root, "AZURITE_BLOB_STORAGE_URL")
        return _EMULATOR_ACCOUNT, f"{root}/{_EMULATOR_ACCOUNT}", {"emulator": "true"}
    endpoint = fields.get("blobendpoint") or setting("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    endpoint = endpoint and endpoint_url(endpoint, "The Azure blob endpoint")
    parts = urlsplit(endpoint)
    configured = (
        fields.get("accountname")
        or setting("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
        or parts.path.strip("/")
        or parts.netloc.partition(".")[0]
    )
    account = bucket.partition("@")[2] or configured
    if not account:
        raise UsageError(
            f"az://{bucket} names no storage account. Write az://{bucket}@account/prefix, or set "
            "AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING."
        )
    if configured and account != configured:
        endpoint, fields = "", {"foreign": "true"}
    scheme = fields.get("defaultendpointsprotocol", "https")
    usual = f"{scheme}://{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
    return account, endpoint or endpoint_url(usual, "The Azure account's address"), fields


def azure_endpoint(bucket: str) -> str:
    return _azure_account(bucket)[1]


def azure_access(bucket: str, *, metadata: bool) -> Access:
    account, endpoint, fields = _azure_account(bucket)
    container = bucket.partition("@")[0]
    config = {"account_name": account, "endpoint": endpoint}
    how = "set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_ACCOUNT_KEY or AZURE_USE_AZURE_CLI"
    advice = f"Check that the account may read and list the container, or {how}."
    access = functools.partial(Access, "AzureStore", container, f"{endpoint}/{container}")
    key, sas = fields.get("accountkey", ""), fields.get("sharedaccesssignature", "")
    keys = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_KEY")
    signatures = ("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY")
    if not key and not sas:
        key, sas = setting(*keys), setting(*signatures)
    # A key or signature belongs to one account, and goes to no other.
    if not flag("AZURE_SKIP_SIGNATURE") and not ("foreign" in fields and (key or sas)):
        if "emulator" in fields:
            return access({"account_name": account, "use_emulator": "true"}, advice)
        if key:
            if len(key) % 4 or not re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", key):
                raise UsageError(f"The key for Azure's {account} is not base64. Copy it again.")
            return access(config, advice, Fixed.of(access_key=key))
        if sas := sas.lstrip("?"):
            return access(config, advice, Fixed.of(sas_token=sas), plain_query=sas)
        if token := setting("AZURE_STORAGE_TOKEN"):
            return access(config, advice, Fixed.of(token=token))
        has_app = setting("AZURE_CLIENT_ID") and setting("AZURE_TENANT_ID")
        has_app = has_app and setting("AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE")
        if has_app or flag("AZURE_USE_AZURE_CLI"):
            return access(config, advice)
        service = setting("IDENTITY_ENDPOINT", "AZURE_MSI_ENDPOINT") or METADATA_URL
        if metadata and has_metadata_service(service):
            return access(config, advice, uses_metadata=True)
    config["skip_signature"] = "true"
    return access(config, no_credentials(how), Fixed.of(token=""), plain_query="")
