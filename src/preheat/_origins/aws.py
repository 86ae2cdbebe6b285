"""S3 and compatible stores: their endpoints, credentials and signatures."""

import hashlib
import hmac
import os
import re
import time
from importlib import import_module
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from preheat._errors import AccessError, UsageError
from preheat._http import Client
from preheat._http.response import Response
from preheat._origins import clouds
from preheat._origins.clouds import BucketAccess, BucketRequest
from preheat._system.settings import flag, path_setting, setting

_REGION = re.compile(r"[\w-]{1,64}", re.ASCII)
_EXPRESS = re.compile(r".+--([a-z0-9]+(?:-[a-z0-9]+)+)--x-s3")
_SESSION_LIFE = 300.0  # S3 Express's, in seconds

# The regions that buckets turned out to be in, by custom endpoint and bucket.
_regions: dict[tuple[str, str], str] = {}


class _Keys(NamedTuple):
    """AWS credentials."""

    access_key: str
    secret_key: str
    token: str | None


class S3Access(BucketAccess):
    """Signs as AWS's SDK does. botocore finds any credentials that are not in the environment."""

    how = "set AWS_ACCESS_KEY_ID and its secret key, or AWS_PROFILE"
    hint = (
        " For a public bucket, set AWS_NO_SIGN_REQUEST=true; if the requester pays, "
        "AWS_REQUEST_PAYER=requester."
    )

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        self._name = setting("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
        self._profile = _read_profile(self._name or "default")
        self._identity += (repr(self._profile),)
        custom = setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        custom = custom or self._option("endpoint_url")
        is_used = custom and not self._is_on("ignore_configured_endpoint_urls")
        self._custom = clouds.endpoint_url(custom, "AWS_ENDPOINT_URL") if is_used else ""
        self._zone = express[1] if (express := _EXPRESS.fullmatch(bucket)) else ""
        region = _regions.get((self._custom, bucket)) or setting("AWS_REGION", "AWS_DEFAULT_REGION")
        self._move_to(region or self._option("region") or "us-east-1")

    def sign(self, request: BucketRequest, timeout: float) -> tuple[str, dict[str, str]]:
        keys = self._keys()
        self.is_anonymous = keys is None
        if keys is None:
            return self.url_of(request), {}
        if self._zone:
            session = self.leased(lambda: self._open_session(keys, timeout), self.bucket)
            return self._signed(request, session, "x-amz-s3session-token")
        return self._signed(request, keys)

    def relocate(self, response: Response, body: bytes, timeout: float) -> None:
        named = re.search(rb"<Region>([\w-]+)</Region>", body)
        region = named[1].decode() if named else response.header("X-Amz-Bucket-Region")
        if not region:  # A HEAD of the bucket always tells.
            what = f"the region of s3://{self.bucket}"
            with Client().request("HEAD", self.url, what=what, timeout=timeout) as reply:
                region = reply.header("X-Amz-Bucket-Region")
        if _REGION.fullmatch(region):
            _regions[self._custom, self.bucket] = region
            self._move_to(region)

    def _option(self, name: str) -> str:
        nested = self._profile.get("s3")
        value = nested.get(name) if isinstance(nested, dict) else None
        return str(value or self._profile.get(name, ""))

    def _is_on(self, name: str) -> bool:
        return (setting(f"AWS_{name.upper()}") or self._option(name)).lower() == "true"

    def _move_to(self, region: str) -> None:
        if not _REGION.fullmatch(region):
            raise UsageError("The AWS region is not valid. Set AWS_REGION to one like us-east-1.")
        is_fips = self._is_on("use_fips_endpoint")
        service = "-".join(
            filter(None, ["s3express" if self._zone else "s3", "fips" * is_fips, self._zone])
        )
        service += ".dualstack" * self._is_on("use_dualstack_endpoint")
        suffix = ".cn" * region.startswith("cn-")
        endpoint = self._custom or f"https://{service}.{region}.amazonaws.com{suffix}"
        if not (
            (not self._custom and (is_fips or self._zone))  # These have no other style.
            or self._option("addressing_style") == "virtual"
            or flag("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
        ):
            endpoint += f"/{self.bucket}"
        elif f"://{self.bucket}." not in endpoint:
            endpoint = endpoint.replace("://", f"://{self.bucket}.")
        self.url, self._region = endpoint, region

    def _keys(self) -> _Keys | None:
        if flag("AWS_SKIP_SIGNATURE", "AWS_NO_SIGN_REQUEST"):
            return None
        # The SDK's first place too. Importing botocore takes over 0.1 s.
        key, secret = setting("AWS_ACCESS_KEY_ID"), setting("AWS_SECRET_ACCESS_KEY")
        if key and secret:
            self.login_origin = "AWS_ACCESS_KEY_ID"
            return _Keys(key, secret, setting("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"))
        if key or secret:
            raise UsageError(
                "Only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set. Set both, or "
                "neither."
            )
        try:
            if (credentials := self.leased(self._find_credentials)) is None:
                return None
            self.login_origin = f"{credentials.method}, in the profile {self._name or 'default'}"
            return _Keys(*credentials.get_frozen_credentials()[:3])
        except Exception as error:
            failure = error  # Raised from outside this block, ours does not carry it.
        if type(failure).__name__ == "ProfileNotFound":
            raise UsageError(
                f"There is no AWS profile {self._name!r} in ~/.aws/config or ~/.aws/credentials. "
                "Check AWS_PROFILE."
            )
        who = f"AWS's settings (profile {self._name or 'default'!r})"
        raise clouds.no_login(who, failure, "Check them, or run `aws sso login`.")

    def _find_credentials(self) -> tuple[Any, float]:
        """botocore's, which renew themselves; or None."""
        profile = {"profile": (None, None, self._name or None, None)}
        session = import_module("botocore.session").Session(profile)
        endpoint = "ec2_metadata_service_endpoint"
        service = session.get_config_variable(endpoint) or setting("AWS_METADATA_ENDPOINT")
        session.set_config_variable(endpoint, service or None)
        chain = session.get_component("credential_provider")
        instance = chain.get_provider("iam-role")
        chain.remove("iam-role")  # Off a cloud it waits twice as long as the look below.
        found = chain.load_credentials()
        if str(session.get_config_variable(f"{endpoint}_mode")).lower() == "ipv6":
            service = service or "http://[fd00:ec2::254]"
        if found is None and clouds.has_metadata_service(service or clouds.METADATA_URL):
            found = instance.load()
        return found, clouds.UNDATED

    def _open_session(self, keys: _Keys, timeout: float) -> tuple[_Keys, float]:
        """The short-lived keys that an S3 Express bucket is read with."""
        url, headers = self._signed(BucketRequest("GET", query={"session": ""}), keys)
        what = f"a session on s3://{self.bucket}"
        with Client(url, headers).request("GET", url, what=what, timeout=timeout) as response:
            if response.status not in (200, 400, 403):
                raise response.failure()
            body = response.read(clouds.MAX_TOKEN_REPLY).decode("ascii", "replace")
        names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
        values = [found[1] for name in names if (found := re.search(f"<{name}>([!-;=-~]+)<", body))]
        if response.status != 200 or len(values) < len(names):
            raise AccessError(
                f"{response.host} refused {what} ({response.status}). Check the credentials, and "
                "that they allow s3express:CreateSession."
            )
        return _Keys(*values), _SESSION_LIFE

    def _signed(
        self, request: BucketRequest, keys: _Keys, token_header: str = "x-amz-security-token"
    ) -> tuple[str, dict[str, str]]:
        """Signature version 4."""
        if not re.fullmatch(r"[ -~]*", keys.access_key + keys.secret_key + (keys.token or "")):
            raise UsageError("An AWS key holds a character that no key has. Copy it again.")
        url, now = self.url_of(request), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        parts, payload = urlsplit(url), hashlib.sha256(request.body or b"").hexdigest()
        headers = {"x-amz-content-sha256": payload, "x-amz-date": now}
        headers |= {name: it for name, it in request.headers.items() if name.startswith("x-amz-")}
        headers[token_header] = keys.token or ""
        if setting("AWS_REQUEST_PAYER").lower() in ("requester", "true"):
            headers["x-amz-request-payer"] = "requester"
        signed = sorted(item for item in (headers | {"host": parts.netloc}).items() if item[1])
        names = ";".join(name for name, _ in signed)
        lines = [request.method, parts.path or "/", parts.query]
        lines += [*(f"{name}:{value}" for name, value in signed), "", names, payload]
        scope = [now[:8], self._region, "s3express" if self._zone else "s3", "aws4_request"]
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        signature = f"AWS4{keys.secret_key}".encode()
        for text in (*scope, f"AWS4-HMAC-SHA256\n{now}\n{'/'.join(scope)}\n{digest}"):
            signature = hmac.digest(signature, text.encode(), "sha256")
        headers["Authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{'/'.join(scope)}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        return url, headers


def _read_profile(name: str) -> dict[str, Any]:
    """The profile's settings from both files, with those of its `services` under `s3`."""
    config = _parsed("load_config", path_setting("AWS_CONFIG_FILE") or "~/.aws/config")
    path = path_setting("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"
    profile: dict[str, Any] = config.get("profiles", {}).get(name, {})
    profile |= _parsed("raw_config_parse", path).get(name, {})
    service = config.get("services", {}).get(str(profile.get("services")), {}).get("s3")
    nested = [it for it in (profile.get("s3"), service) if isinstance(it, dict)]
    return profile | {"s3": {key: value for it in nested for key, value in it.items()}}


def _parsed(function: str, path: str) -> Any:
    if not os.path.isfile(os.path.expanduser(path)):
        return {}
    loader = import_module("botocore.configloader")
    try:
        return getattr(loader, function)(path)
    except Exception:
        pass  # Its context quotes the line, which may hold a key.
    raise UsageError(f"{path} is not a valid AWS settings file. Mend it, or run `aws configure`.")
