"""The user's Hugging Face settings, login and cache."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from preheat._errors import UsageError
from preheat._http.urls import base_url, basic_auth
from preheat._system.settings import flag, path_setting, setting

DEFAULT_ENDPOINT = "https://huggingface.co"
RUN_SETTING = "PREHEAT_RUN"
"""Under `preheat run`: the URL that it has put in HF_ENDPOINT, a space, and the hub's own."""


def endpoint() -> str:
    """As the user set it. Preheat goes to the hub itself, also from inside `preheat run`."""
    given, (own, _, behind) = setting("HF_ENDPOINT"), setting(RUN_SETTING).partition(" ")
    return (behind if given == own else given) or DEFAULT_ENDPOINT


def endpoint_root() -> str:
    """The hub's URL, with no credential and no trailing slash. Empty if it is not valid."""
    return base_url(endpoint())


def _tokens(token: str | None) -> Iterator[tuple[str, str]]:
    """The user's tokens for the hub, each after where it was found, in order of precedence."""
    if token is not None:
        yield "hf_token", token.strip()
    elif not flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        for name in filter(setting, ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")):
            yield name, setting(name)
        path = Path(path_setting("HF_TOKEN_PATH") or _hf_home() / "token")
        yield str(path), _saved_token(path).strip()


def _hubs_token(token: str | None) -> tuple[str, str]:
    return next((it for it in _tokens(token) if not _is_for_servers(it[1])), ("", ""))


def _is_for_servers(token: str) -> bool:
    """Stock clients need a Preheat server's token as HF_TOKEN, but it is not the hub's to see."""
    return bool(token) and token in map(setting, ("PREHEAT_TOKEN", "PREHEAT_WRITE_TOKEN"))


def server_authorization(token: str | None) -> str:
    """The header to give if HF_ENDPOINT turns out to be a Preheat server, or nothing."""
    _, first = next(_tokens(token), ("", ""))
    return f"Bearer {first}" if _is_for_servers(first) and first.isascii() else ""


def login_origin(token: str | None) -> str:
    """The setting or the file that `authorization` goes by, or nothing."""
    if urlsplit(endpoint()).netloc.rpartition("@")[0]:
        return "HF_ENDPOINT"
    where, found = _hubs_token(token)
    return where if found else ""


def authorization(token: str | None) -> str:
    """The `Authorization` header for the hub, or nothing."""
    if userinfo := urlsplit(endpoint()).netloc.rpartition("@")[0]:
        return basic_auth(userinfo)
    _, token = _hubs_token(token)
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError(
            "The Hugging Face token holds a space or another character that no token has. Check "
            "HF_TOKEN, or log in again with `hf auth login`."
        )
    return f"Bearer {token}" if token else ""


def _hf_home() -> Path:
    caches = path_setting("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(path_setting("HF_HOME") or os.path.join(caches, "huggingface"))


def _saved_token(path: Path) -> str:
    try:
        saved = path.read_bytes()
    except OSError:
        return ""
    is_wide = saved.startswith((b"\xff\xfe", b"\xfe\xff"))
    return saved.decode("utf-16" if is_wide else "utf-8-sig", "replace")


def cache_folder() -> Path:
    return Path(path_setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or _hf_home() / "hub")
