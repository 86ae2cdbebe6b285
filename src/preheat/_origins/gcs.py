"""Google Cloud Storage: its endpoint and logins."""

import json
import os
import time
from datetime import UTC
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from preheat._errors import Error, UsageError
from preheat._http import Client
from preheat._origins import clouds
from preheat._origins.clouds import BucketAccess, BucketRequest
from preheat._system.settings import flag, path_setting, setting

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_KEY_FILES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT")


class GcsAccess(BucketAccess):
    """Sends a bearer token. google-auth makes one of any login that is kept as JSON."""

    how = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        if emulator := setting("STORAGE_EMULATOR_HOST"):
            endpoint = clouds.endpoint_url(emulator, "STORAGE_EMULATOR_HOST", scheme="http")
        else:
            endpoint = setting("GOOGLE_BASE_URL") or "https://storage.googleapis.com"
        self.url = f"{clouds.endpoint_url(endpoint, 'GOOGLE_BASE_URL')}/{bucket}"
        self._skips_login = bool(emulator) or flag("GOOGLE_SKIP_SIGNATURE")

    def sign(self, request: BucketRequest, timeout: float) -> tuple[str, dict[str, str]]:
        token = ""
        if not self._skips_login:
            token = setting("GOOGLE_BEARER_TOKEN") or self.leased(lambda: self._log_in(timeout))
            self.login_origin = self.login_origin or _login_origin()
        self.is_anonymous = not token
        return self.url_of(request), clouds.bearer(token)

    def _log_in(self, timeout: float) -> tuple[str, float]:
        where, text = _saved_login()
        if not where:
            if flag("NO_GCE_CHECK"):
                return "", clouds.UNDATED
            host = setting("GCE_METADATA_HOST", "GCE_METADATA_IP")
            url = f"http://{host}" if host else clouds.METADATA_URL
            url += "/computeMetadata/v1/instance/service-accounts/default/token"
            return clouds.machine_token(url, {"Metadata-Flavor": "Google"}, timeout)
        login = None
        try:
            login = _login_of(json.loads(text))
            login.refresh(lambda *args, **options: _send(timeout, *args, **options))
            until = login.expiry and login.expiry.replace(tzinfo=UTC).timestamp()
            return str(login.token), until - time.time() if until else clouds.UNDATED
        except Error:
            raise
        except Exception as error:
            failure = error  # Raised from outside this block, ours does not carry it.
        if login is None:
            raise UsageError(f"{where} holds no valid Google login: {self.how}.")
        raise clouds.no_login(f"The login in {where}", failure, f"Check it, or {self.how}.")


def _login_origin() -> str:
    if setting("GOOGLE_BEARER_TOKEN"):
        return "GOOGLE_BEARER_TOKEN"
    return _saved_login()[0] or "this machine's account"


def _saved_login() -> tuple[str, str | bytes]:
    """Where a login was found, and its JSON."""
    if key := setting("GOOGLE_SERVICE_ACCOUNT_KEY"):
        return "GOOGLE_SERVICE_ACCOUNT_KEY", key
    folder = path_setting("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    named = path_setting(*_KEY_FILES, "GOOGLE_APPLICATION_CREDENTIALS")
    path = named or os.path.join(folder, "application_default_credentials.json")
    try:
        return path, Path(path).read_bytes()
    except OSError:
        if not named:
            return "", ""
    raise UsageError(
        "GOOGLE_APPLICATION_CREDENTIALS names no file that can be read. Set it to the path of a "
        "key file."
    )


def _login_of(info: dict[str, Any]) -> Any:
    """Not by `google.auth.default`, which needs `requests` and asks Google for the project too."""

    def kind(module: str) -> Any:
        return import_module(f"google.{module}").Credentials

    match info.get("type", "service_account"):
        case "service_account":  # It signs its own token, with no request.
            defaults = {"token_uri": "https://oauth2.googleapis.com/token"}
            return kind("oauth2.service_account").from_service_account_info(
                defaults | info, scopes=_SCOPES, always_use_jwt_access=True
            )
        case "authorized_user":
            return kind("oauth2.credentials").from_authorized_user_info(info)
        case "external_account_authorized_user":
            return kind("auth.external_account_authorized_user").from_info(info)
        case "impersonated_service_account":
            login = kind("auth.impersonated_credentials")
            return login.from_impersonated_service_account_info(info, _SCOPES)
    source = info["credential_source"]
    module = "pluggable" if "executable" in source else "identity_pool"
    module = "aws" if "environment_id" in source else module
    return kind(f"auth.{module}").from_info(info, scopes=_SCOPES)


def _send(
    limit: float, url: str, method: str = "GET", body: Any = None, headers: Any = None, **_: object
) -> SimpleNamespace:
    """google-auth's transport, with Preheat's proxies and certificates."""
    body = body.encode() if isinstance(body, str) else body
    client = Client(url, headers)
    with client.request(method, url, what="a Google token", body=body, timeout=limit) as response:
        if response.is_transient:
            raise response.failure()
        data = response.read(clouds.MAX_TOKEN_REPLY)
    return SimpleNamespace(status=response.status, headers={}, data=data)
