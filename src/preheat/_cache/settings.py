"""A cache's settings: from its arguments, or else from the environment."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from preheat._demand import DEFAULT_POLICY, policy_named
from preheat._errors import UsageError
from preheat._origins.group import LAN, check_token
from preheat._origins.server import server_url, token_setting
from preheat._system.settings import flag, path_setting, setting
from preheat._units import parse_size, shown

_SMALLEST_BARE = 10_000


@dataclass(frozen=True)
class Settings:
    """All that configures a cache."""

    path: Path
    shelter: Path | None
    """Where only copies are kept as well, if `path` is the platform's cache folder."""
    max_size: int | None
    policy: str
    servers: tuple[str, ...]
    offline: bool
    hub_offline: bool
    """`HF_HUB_OFFLINE`, which concerns the hub's sources alone."""
    trust_hashes: bool
    """Whether digests that are not bound to their file may stand in for fetching."""
    hf_token: str | None = field(repr=False)

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str] | None,
        max_size: int | str | None,
        policy: str | None,
        servers: str | Iterable[str] | None,
        offline: bool | None,
        hf_token: str | None,
    ) -> Self:
        if max_size is not None:
            max_size = parse_budget(max_size, what="max_size")
        elif text := setting("PREHEAT_MAX_SIZE"):
            max_size = parse_budget(text, what="PREHEAT_MAX_SIZE")
        policy = policy or setting("PREHEAT_POLICY") or DEFAULT_POLICY
        policy_named(policy)
        folder, shelter = _folders(path)
        urls = _servers(setting("PREHEAT_SERVERS") if servers is None else servers)
        is_offline = _switch("PREHEAT_OFFLINE") if offline is None else bool(offline)
        if LAN in urls and not is_offline:
            check_token(token_setting("PREHEAT_TOKEN"))
        return cls(
            path=folder,
            shelter=shelter,
            max_size=max_size,
            policy=policy,
            servers=urls,
            offline=is_offline,
            hub_offline=offline is None and flag("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"),
            trust_hashes=_switch("PREHEAT_TRUST_HASHES"),
            hf_token=_token(hf_token),
        )


def parse_budget(value: int | str, *, what: str) -> int:
    """Text such as `200` has lost its unit, and taking it as bytes would evict everything."""
    size = parse_size(value, what=what)
    if isinstance(value, str) and value.strip().isdigit() and 0 < size < _SMALLEST_BARE:
        raise UsageError(f"{what} {size} needs a unit. Write {size}GB, {size}MB or {size}B.")
    return size


def _token(given: object) -> str | None:
    """True and False mean what they do to huggingface_hub: the saved login, and none."""
    if isinstance(given, bool):
        return None if given else ""
    if given is not None and not isinstance(given, str):
        raise UsageError(f"hf_token is a string, not {type(given).__name__}.")
    return given


def path_text(path: object, *, what: str) -> str:
    """A path that was given in Python, as text that the system's calls take."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise UsageError(f"{what} is a string or a path, not {shown(path)}.")
    with contextlib.suppress(UnicodeEncodeError):
        if b"\0" not in os.fsencode(text):
            return text
    raise UsageError(f"{what}, {shown(text)}, holds a character that no file's name can.")


def _folders(path: str | os.PathLike[str] | None) -> tuple[Path, Path | None]:
    """The cache's folder, and its shelter."""
    given = "" if path is None else path_text(path, what="A cache's path")
    text = os.path.expanduser(given) or path_setting("PREHEAT_CACHE")
    if "://" in text:
        raise UsageError("The cache has to be a folder on this machine, such as ~/.cache/preheat.")
    if text and (folder := Path(os.path.abspath(text))).name != "preheat":
        return folder, None
    import platformdirs

    default = Path(os.path.abspath(platformdirs.user_cache_dir("preheat")))
    shelter = Path(os.path.abspath(platformdirs.user_data_dir("preheat")), "only-copies")
    # A folder that the user names is theirs to keep, but a shelter that it has stays its own.
    if text and not (folder == default and os.path.isdir(shelter)):
        return folder, None
    return default, shelter


def _switch(name: str) -> bool:
    if not flag(name) and setting(name).lower() not in ("", "0", "false", "no", "off"):
        raise UsageError(f"Cannot read {name}={shown(setting(name))}. Set it to 1 or 0.")
    return flag(name)


def _servers(given: str | Iterable[str]) -> tuple[str, ...]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise UsageError("Give servers as a list of URLs, such as ['http://cache:7070'].")
    urls = (url for item in items for url in item.replace(",", " ").split())
    return tuple(dict.fromkeys(server_url(url, "The list of servers") for url in urls))
