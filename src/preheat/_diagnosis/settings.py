"""The settings and logins in effect, as they may be shown. A value shows only if it is listed."""

import difflib
import os
from urllib.parse import urlsplit

import msgspec

from preheat._cache.settings import Settings
from preheat._http.urls import may_misread_password, place_of
from preheat._origins import Origin, Source, hub_settings
from preheat._origins.bucket import BucketOrigin
from preheat._system.settings import BUNDLE_SETTINGS, setting
from preheat._units import format_size

_OWN_SECRETS = "PREHEAT_TOKEN", "PREHEAT_WRITE_TOKEN"
_OWN_OTHERS = "PREHEAT_OFFLINE", "PREHEAT_TRUST_HASHES", "PREHEAT_OLLAMA_KEYS", "PREHEAT_LOG_FORMAT"
_HUB_PLAIN = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"),
    *("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"),
)
_PREFIXES = {
    "hf": ("HF_ENDPOINT", "HF_TOKEN", "HUGGING", *_HUB_PLAIN),
    "s3": ("AWS_",),
    "gs": ("GOOGLE_", "GCE_", "STORAGE_EMULATOR_HOST"),
    "az": ("AZURE_",),
}
_PROXIES = "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"
_CERTIFICATES = *BUNDLE_SETTINGS, "SSL_CERT_DIR"
_URLS = (
    *_PROXIES,
    *("HF_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AZURE_STORAGE_ENDPOINT"),
    *("GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"),
)
_PLAIN = (
    *_OWN_OTHERS,
    *_CERTIFICATES,
    *_HUB_PLAIN,
    "NO_PROXY",
    *("AWS_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_NO_SIGN_REQUEST"),
    *("AWS_EC2_METADATA_DISABLED", "AZURE_STORAGE_ACCOUNT_NAME"),
)
_MISSPELT = 0.8  # Kubernetes sets PREHEAT_SERVICE_HOST and the like, which are further off


class SettingInEffect(msgspec.Struct):
    """One setting."""

    name: str
    value: str
    is_default: bool = False
    """If not, it is from the environment."""


class Login(msgspec.Struct):
    """Whose credentials would be sent."""

    to: str
    found_in: str | None
    """A setting's name, or a file's. None if there are none."""


def _own(settings: Settings) -> dict[str, str]:
    return {
        "PREHEAT_CACHE": str(settings.path),
        "PREHEAT_MAX_SIZE": "none" if settings.max_size is None else format_size(settings.max_size),
        "PREHEAT_POLICY": settings.policy,
        "PREHEAT_SERVERS": ", ".join(settings.servers) or "none",
    }


def in_effect(settings: Settings, source: Source | None) -> list[SettingInEffect]:
    """Preheat's own, and those that are set for the way to the source's origin, or to any."""
    schemes = [source.scheme] if source else _PREFIXES
    prefixes = tuple(prefix for scheme in schemes for prefix in _PREFIXES.get(scheme, ()))
    listed = (*_OWN_SECRETS, *_OWN_OTHERS, *_PROXIES, "NO_PROXY", *_CERTIFICATES)
    names = (it for it in sorted(os.environ) if it.upper() in listed or it.startswith(prefixes))
    return [
        *(SettingInEffect(name, it, not setting(name)) for name, it in _own(settings).items()),
        *(SettingInEffect(name, _shown(name)) for name in names if setting(name)),
    ]


def _shown(name: str) -> str:
    value = setting(name)
    if name.upper() in _PLAIN:
        return value
    url = value if "://" in value else f"http://{value}"
    if name.upper() in _URLS and not may_misread_password(url) and (place := place_of(url)):
        return place.root + (", with a login" if "@" in urlsplit(url).netloc else "")
    return "(set)"


def misspelt(settings: Settings) -> list[str]:
    """A problem for each variable that does nothing, and is nearly one that does."""
    prefix = "PREHEAT_"
    known = [name.removeprefix(prefix) for name in (*_own(settings), *_OWN_SECRETS, *_OWN_OTHERS)]
    typed = (name for name in sorted(os.environ) if name.upper().startswith(prefix))
    return [
        f"{name} is set, and does nothing. Did you mean {prefix}{meant}?"
        for name in typed
        for meant in difflib.get_close_matches(name[len(prefix) :].upper(), known, 1, _MISSPELT)
        if name != prefix + meant
    ]


def logins(settings: Settings, source: Source | None, origin: Origin | None) -> list[Login]:
    """A bucket's is known once `origin` has been asked for something."""
    found = []
    if source is None or source.scheme == "hf":
        found.append(Login("the hub", hub_settings.login_origin(settings.hf_token) or None))
    elif isinstance(origin, BucketOrigin):
        found.append(Login("the bucket", origin.login_origin or None))
    elif source.scheme == "http":
        found.append(
            Login("the web server", "its URL" if source.userinfo or source.query else None)
        )
    if settings.servers:
        found.append(Login("the servers", "PREHEAT_TOKEN" if setting("PREHEAT_TOKEN") else None))
    return found
