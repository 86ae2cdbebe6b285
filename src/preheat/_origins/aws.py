"""AWS's settings: variables, profiles and regions. They serve every S3-compatible store."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from importlib import import_module
from typing import Any

from preheat._errors import AccessError, UsageError
from preheat._origins.client import Client
from preheat._origins.clouds import (
    METADATA_URL,
    endpoint_url,
    has_metadata_service,
    no_credentials,
)
from preheat._origins.runtime import Access, Fixed
from preheat._origins.settings import flag, path_setting, setting

_HOW = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_ADVICE = (
    "Check AWS_ACCESS_KEY_ID or AWS_PROFILE, and that the account may read and list the bucket. "
    "For a public bucket, set AWS_NO_SIGN_REQUEST=true; if the requester pays, "
    "AWS_REQUEST_PAYER=requester."
)
_CONTAINER = "AWS_CONTAINER_CREDENTIALS_FULL_URI"
_REGION = re.compile(r"[\w-]{1,64}", re.ASCII)
# botocore renews credentials at least ten minutes before they expire.
_BOTOCORE_LEASE = timedelta(minutes=9)

# The regions that buckets turned out to be in, by custom endpoint and bucket.
_regions: dict[tuple[str, str], str] = {}


def _keys(key: str, secret: str, token: str = "") -> Fixed:
    return Fixed.of(access_key_id=key, secret_access_key=secret, token=token or None)


@dataclass(frozen=True)
class _Botocore:
    """Credentials that take a program to get: single sign-on, a role, a command."""

    profile: str
    settings: frozenset[tuple[str, str]] = field(repr=False)

    @functools.cached_property
    def _credentials(self) -> Any:
        session = import_module("botocore.session").Session(profile=self.profile or None)
        return session.get_credentials()

    def __call__(self) -> dict[str, object]:
        try:
            keys = self._credentials.get_frozen_credentials()
        except ImportError:
            advice = "It needs botocore: run `pip install boto3`."
        except Exception as error:  # Its text may quote a command's output.
            advice = f"botocore raised {type(error).__name__}. Check it, or run `aws sso login`."
        else:
            expires = datetime.now(UTC) + _BOTOCORE_LEASE
            return {**_keys(keys.access_key, keys.secret_key, keys.token)(), "expires_at": expires}
        who = f"The AWS profile {self.profile!r}" if self.profile else _CONTAINER
        raise AccessError(f"{who} gave no credentials. {advice}")


@functools.lru_cache(maxsize=8)
def _botocore(profile: str, settings: frozenset[tuple[str, str]]) -> _Botocore:
    return _Botocore(profile, settings)


def s3_host(bucket: str) -> str:
    custom = _custom_endpoint(_profile(required=False))
    return custom or f"https://{bucket}.s3.amazonaws.com"


def s3_access(bucket: str, *, metadata: bool) -> Access:
    profile = _profile(required=not setting("AWS_ACCESS_KEY_ID"))
    custom = _custom_endpoint(profile)
    region = (
        _regions.get((custom, bucket))
        or setting("AWS_REGION", "AWS_DEFAULT_REGION")
        or profile.get("region", "us-east-1")
    )
    if not _REGION.fullmatch(region):
        raise UsageError("The AWS region is not valid. Set AWS_REGION to one such as us-east-1.")
    suffix = ".cn" if region.startswith("cn-") else ""
    is_fips = not custom and _is_on("use_fips_endpoint", profile)
    service = "s3-fips" if is_fips else "s3"
    service += ".dualstack" if _is_on("use_dualstack_endpoint", profile) else ""
    endpoint = custom or f"https://{service}.{region}.amazonaws.com{suffix}"
    url = f"{endpoint}/{bucket}"
    config = {"region": region}
    is_virtual = is_fips or profile.get("s3.addressing_style") == "virtual"  # FIPS has no other.
    if is_virtual or flag("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):
        is_named = f"://{bucket}." in endpoint
        url = endpoint = endpoint if is_named else endpoint.replace("://", f"://{bucket}.")
        config["virtual_hosted_style_request"] = "true"
    config["endpoint"] = config["aws_endpoint_url_s3"] = endpoint
    access = functools.partial(Access, "S3Store", bucket, url)
    if not flag("AWS_SKIP_SIGNATURE", "AWS_NO_SIGN_REQUEST"):
        if provider := _provider(profile):
            return access(config, _ADVICE, provider)
        if _has_role_from_platform():
            return access(config, _ADVICE)
        service = setting("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT")
        service = service.rstrip("/") or METADATA_URL
        if metadata and has_metadata_service(service):
            return access({**config, "metadata_endpoint": service}, _ADVICE, uses_metadata=True)
    config["skip_signature"] = "true"
    return access(config, no_credentials(_HOW), _keys("", ""), plain_query="")


def learn_region(access: Access, complaint: str, timeout: float) -> bool:
    """Find the bucket's region after a refusal. True if it is not the one that was used."""
    if named := re.search(r"<Region>([^<]+)</Region>", complaint):
        region = named[1]
    else:
        what = f"the region of s3://{access.bucket}"
        with Client().request("HEAD", access.url, what=what, timeout=timeout) as response:
            region = response.header("X-Amz-Bucket-Region")
    if not _REGION.fullmatch(region) or region == access.config["region"]:
        return False
    _regions[_custom_endpoint(_profile(required=False)), access.bucket] = region
    return True


def _has_role_from_platform() -> bool:
    """Kubernetes and ECS name a role in variables that obstore reads."""
    return bool(
        (setting("AWS_WEB_IDENTITY_TOKEN_FILE") and setting("AWS_ROLE_ARN"))
        or setting("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
        or (setting(_CONTAINER) and setting("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"))
    )


def _provider(profile: dict[str, str]) -> Callable[[], object] | None:
    key, secret = setting("AWS_ACCESS_KEY_ID"), setting("AWS_SECRET_ACCESS_KEY")
    if key and secret:
        return _keys(key, secret, setting("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"))
    if key or secret:
        raise UsageError(
            "Only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set. Set both, or neither."
        )
    key, secret = profile.get("aws_access_key_id", ""), profile.get("aws_secret_access_key", "")
    if key and secret and "role_arn" not in profile:
        return _keys(key, secret, profile.get("aws_session_token", ""))
    programs = ("role_arn", "sso_session", "sso_start_url", "credential_process", "login_session")
    if any(name in profile for name in programs):
        provider = _botocore(_profile_name() or "default", frozenset(profile.items()))
    elif setting(_CONTAINER) and not _has_role_from_platform():  # as in CloudShell and Greengrass
        provider = _botocore("", frozenset({(_CONTAINER, setting(_CONTAINER))}))
    else:
        return None
    provider()  # Here its error is ours to word. From inside obstore it would not be.
    return provider


def _is_on(name: str, profile: dict[str, str]) -> bool:
    value = setting(f"AWS_{name.upper()}") or profile.get(f"s3.{name}") or profile.get(name, "")
    return value.lower() == "true"


def _custom_endpoint(profile: dict[str, str]) -> str:
    if _is_on("ignore_configured_endpoint_urls", profile):
        return ""
    text = (
        setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        or profile.get("s3.endpoint_url")
        or profile.get("endpoint_url")
    )
    return endpoint_url(text, "AWS_ENDPOINT_URL") if text else ""


def _profile_name() -> str:
    return setting("AWS_PROFILE", "AWS_DEFAULT_PROFILE")


def _profile(*, required: bool) -> dict[str, str]:
    """The chosen profile's settings from both files, with nested ones as `s3.name`."""
    name = _profile_name() or "default"
    config = _sections(path_setting("AWS_CONFIG_FILE") or "~/.aws/config")
    keys = _sections(path_setting("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
    found = [config.get(name) if name == "default" else None, config.get(f"profile {name}")]
    found.append(keys.get(name))
    if required and name != "default" and all(section is None for section in found):
        raise UsageError(
            f"There is no AWS profile {name!r} in ~/.aws/config or ~/.aws/credentials. Check "
            "AWS_PROFILE."
        )
    profile = {key: value for section in found for key, value in (section or {}).items()}
    services = config.get(f"services {profile.get('services')}", {})
    for line in f"{profile.get('s3', '')}\n{services.get('s3', '')}".splitlines():
        key, _, value = line.partition("=")
        profile[f"s3.{key.strip()}"] = value.strip()
    return {key: value for key, value in profile.items() if value}


def _sections(path: str) -> dict[str, dict[str, str]]:
    import configparser

    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8-sig")
        return {" ".join(name.split()): dict(parser[name]) for name in parser.sections()}
    except (configparser.Error, UnicodeError):
        pass  # Its text quotes the line, which may hold a key.
    raise UsageError(f"{path} is not a valid AWS settings file. Mend it, or run `aws configure`.")
