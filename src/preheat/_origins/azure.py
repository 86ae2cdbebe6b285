"""Azure Blob Storage: its accounts, credentials and signatures."""

import base64
import hmac
import json
import re
import time
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from preheat._errors import AccessError, UsageError
from preheat._http.response import format_date
from preheat._origins import clouds
from preheat._origins.clouds import BucketAccess, BucketRequest
from preheat._system.settings import flag, path_setting, setting

# Unless it names a version, a request gets that of 2009, which lacks large blobs.
_VERSION = "2023-11-03"
_RESOURCE = "https://storage.azure.com"
# What Microsoft publishes for its emulator.
_EMULATOR = {
    "accountname": "devstoreaccount1",
    "accountkey": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/"
    "KBHBeksoGMGw==",
}
_KEYS = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_KEY")
_SIGNED_HEADERS = (
    *("Content-Encoding", "Content-Language", "Content-Length", "Content-MD5", "Content-Type"),
    *("Date", "If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"),
)


class AzureAccess(BucketAccess):
    """Signs with the account's key, or sends a shared access signature or a token."""

    how = "set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_ACCOUNT_KEY or AZURE_USE_AZURE_CLI"

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        container, _, named = bucket.partition("@")
        fields = _connection_string()
        endpoint = fields.get("blobendpoint") or setting("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
        endpoint = endpoint and clouds.endpoint_url(endpoint, "The Azure blob endpoint")
        parts = urlsplit(endpoint)
        configured = (
            fields.get("accountname")
            or setting("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
            or parts.path.strip("/")
            or parts.netloc.partition(".")[0]
        )
        self._account = named or configured
        if not self._account:
            raise UsageError(
                f"az://{bucket} names no storage account. Write az://{bucket}@account/prefix, or "
                "set AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING."
            )
        self._key, self._sas = fields.get("accountkey", ""), fields.get("sharedaccesssignature", "")
        self.login_origin = "the connection string"
        if not self._key and not self._sas:
            self.login_origin = _login_origin()
            self._key = setting(*_KEYS)
            self._sas = setting("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY")
        self._skips_login = flag("AZURE_SKIP_SIGNATURE")
        if configured and self._account != configured:
            # A key or signature belongs to one account, and goes to no other.
            endpoint, fields = "", {}
            self._skips_login |= bool(self._key or self._sas)
        scheme = fields.get("defaultendpointsprotocol", "https")
        suffix = fields.get("endpointsuffix", "core.windows.net")
        endpoint = endpoint or f"{scheme}://{self._account}.blob.{suffix}"
        self.url = f"{clouds.endpoint_url(endpoint, 'The Azure blob endpoint')}/{container}"

    def sign(self, request: BucketRequest, timeout: float) -> tuple[str, dict[str, str]]:
        url, headers = self.url_of(request), {"x-ms-version": _VERSION}
        if self._skips_login:
            self.is_anonymous = True
        elif self._key:
            headers |= self._shared_key(request, urlsplit(url).path)
        elif self._sas:
            url += ("&" if request.query else "?") + self._sas.lstrip("?")
        else:
            token = setting("AZURE_STORAGE_TOKEN") or self.leased(lambda: self._log_in(timeout))
            self.is_anonymous = not token
            headers |= clouds.bearer(token) | {"x-ms-date": format_date(time.time())}
        return url, headers

    def _shared_key(self, request: BucketRequest, path: str) -> dict[str, str]:
        if len(self._key) % 4 or not re.fullmatch(r"[A-Za-z0-9+/]+={0,2}", self._key):
            raise UsageError(f"The key for Azure's {self._account} is not base64. Copy it again.")
        now, length = format_date(time.time()), str(len(request.body or b"") or "")
        sent = {"Content-Length": length, "x-ms-date": now, "x-ms-version": _VERSION}
        sent |= request.headers
        lines = [request.method, *(sent.get(name, "") for name in _SIGNED_HEADERS)]
        lines += [f"{name}:{sent[name]}" for name in sorted(sent) if name.startswith("x-ms-")]
        lines += [f"/{self._account}{path}", *map(":".join, sorted(request.query.items()))]
        digest = hmac.digest(base64.b64decode(self._key), "\n".join(lines).encode(), "sha256")
        signature = base64.b64encode(digest).decode()
        return {"x-ms-date": now, "Authorization": f"SharedKey {self._account}:{signature}"}

    def _log_in(self, timeout: float) -> tuple[str, float]:
        client, tenant = setting("AZURE_CLIENT_ID"), setting("AZURE_TENANT_ID")
        if client and tenant and (proof := _proof_of_identity()):
            host = setting("AZURE_AUTHORITY_HOST") or "login.microsoftonline.com"
            url = f"{clouds.endpoint_url(host, 'AZURE_AUTHORITY_HOST')}/{tenant}/oauth2/v2.0/token"
            form = {"grant_type": "client_credentials", "scope": f"{_RESOURCE}/.default"}
            try:
                return clouds.ask_token(url, {}, form | proof | {"client_id": client}, timeout)
            except AccessError as error:
                advice = "Check AZURE_CLIENT_ID, AZURE_TENANT_ID and the secret or federated token."
                raise AccessError(f"{error} {advice}") from None
        if flag("AZURE_USE_AZURE_CLI"):
            return _token_from_cli()
        url = setting("IDENTITY_ENDPOINT", "AZURE_MSI_ENDPOINT")
        url = url or f"{clouds.METADATA_URL}/metadata/identity/oauth2/token"
        query = {"api-version": "2019-08-01", "resource": _RESOURCE}
        query |= {"client_id": client} if client else {}
        headers = {"Metadata": "true", "X-Identity-Header": setting("IDENTITY_HEADER")}
        return clouds.machine_token(f"{url}?{urlencode(query)}", headers, timeout)


def _login_origin() -> str:
    """In the order in which `sign` looks."""
    names = [*_KEYS, "AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_TOKEN"]
    if setting("AZURE_CLIENT_ID") and setting("AZURE_TENANT_ID"):
        names += ["AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_SECRET"]
    last = "the `az` command" if flag("AZURE_USE_AZURE_CLI") else "this machine's identity"
    return next(filter(setting, names), last)


def _connection_string() -> dict[str, str]:
    pairs = (part.partition("=") for part in setting("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs if value}
    is_emulated = fields.get("usedevelopmentstorage", "").lower() == "true"
    if not (is_emulated or flag("AZURE_STORAGE_USE_EMULATOR")):
        return fields
    root = setting("AZURITE_BLOB_STORAGE_URL") or "http://127.0.0.1:10000"
    return _EMULATOR | {"blobendpoint": f"{root.rstrip('/')}/{_EMULATOR['accountname']}"}


def _proof_of_identity() -> dict[str, str]:
    if path := path_setting("AZURE_FEDERATED_TOKEN_FILE"):
        try:
            assertion = Path(path).read_text("ascii", "replace").strip()
        except OSError:
            raise UsageError("AZURE_FEDERATED_TOKEN_FILE names no file that can be read.") from None
        kind = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
        return {"client_assertion_type": kind, "client_assertion": assertion}
    return {"client_secret": secret} if (secret := setting("AZURE_CLIENT_SECRET")) else {}


def _token_from_cli() -> tuple[str, float]:
    import subprocess

    command = ["az", "account", "get-access-token", "--output", "json", "--resource", _RESOURCE]
    try:
        token = json.loads(subprocess.run(command, capture_output=True, timeout=60).stdout)
        # Older releases give only a local time, and a token with five minutes left at least.
        return str(token["accessToken"]), token.get("expires_on", time.time() + 300) - time.time()
    except (OSError, ValueError, KeyError, TypeError, subprocess.TimeoutExpired):
        pass  # Its text may quote the token.
    raise AccessError("Azure's `az` command gave no token. Install it, and run `az login`.")
