"""What a server was started with, checked before it listens."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from preheat._errors import UsageError
from preheat._http.urls import Place, place_of
from preheat._origins import Source, parse_source
from preheat._origins.group import LAN, check_token
from preheat._origins.server import server_url, token_setting
from preheat._origins.source import REMOTE
from preheat._system.settings import setting
from preheat._units import parse_size, shown


@dataclass(frozen=True)
class ServerOptions:
    """A server's flags and tokens."""

    host: str
    port: int
    aliases: dict[str, Source]
    allowed: tuple[str, ...]
    """Folders, as `Source.base` spells them."""
    public: tuple[str, ...]
    peers: tuple[str, ...]
    rate: int | None
    cert: Path | None
    key: Path | None
    logs_json: bool
    token: str = field(repr=False)
    write_token: str = field(repr=False)

    @classmethod
    def read(
        cls,
        *,
        host: str,
        port: int,
        alias: Sequence[str],
        allow: Sequence[str],
        public: Sequence[str],
        peers: str,
        limit_rate: str | None,
        cert: Path | None,
        key: Path | None,
        log_format: str = "",
    ) -> Self:
        host = host.strip().strip("[]")
        if host and place_of(Place("http", host, port).root) is None:
            raise UsageError(f"--host takes an address or a name with no port, not {shown(host)}.")
        token, write_token = token_setting("PREHEAT_TOKEN"), token_setting("PREHEAT_WRITE_TOKEN")
        urls = tuple(server_url(url, "--peers") for url in peers.replace(",", " ").split())
        if LAN in urls:
            check_token(token)
            if is_loopback(host) or ":" in host:
                raise UsageError(
                    f"With --peers {LAN}, the other members have to reach this one by IPv4, and on "
                    f"{host} they cannot. Give --host 0.0.0.0."
                )
        if not (is_loopback(host) or token or public):
            raise UsageError(
                f"On {host or 'every address'}, anyone who can reach this machine could read all "
                "that its login can.\nSet PREHEAT_TOKEN to a secret that clients will give, or say "
                "what is open to all: --public 'org/*', or --public '*'."
            )
        if token and token == write_token:
            raise UsageError("PREHEAT_WRITE_TOKEN has to differ from PREHEAT_TOKEN.")
        if key is not None and cert is None:
            raise UsageError("--key needs --cert.")
        log_format = (log_format or setting("PREHEAT_LOG_FORMAT") or "plain").lower()
        if log_format not in ("plain", "json"):
            raise UsageError(
                f"--log-format and PREHEAT_LOG_FORMAT take plain or json, not {shown(log_format)}."
            )
        aliases = dict(map(_alias, alias))
        if len(aliases) < len(alias):
            raise UsageError("Two of the --alias options have the same name.")
        allowed = [*aliases.values(), *(_prefix(text, "--allow") for text in allow)]
        return cls(
            host=host,
            port=port,
            aliases=aliases,
            allowed=tuple(source.base for source in allowed),
            public=tuple(map(_pattern, public)),
            peers=urls,
            rate=None if limit_rate is None else _rate(limit_rate),
            cert=cert,
            key=key,
            logs_json=log_format == "json",
            token=token,
            write_token=write_token,
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _prefix(text: str, option: str) -> Source:
    text = text.strip()
    is_remote = REMOTE.match(text) and not text.startswith(("hf:", "preheat:"))
    source = parse_source(text.rstrip("/") + "/") if is_remote else None
    if source is None or source.scheme in ("hf", "local") or source.path or "*" in text:
        raise UsageError(
            f"{option} takes a folder in a bucket or on a web server, such as s3://models/ or "
            "https://host/weights/. The hub is always allowed, and local paths never are."
        )
    if source.userinfo or source.query:
        raise UsageError(f"The URL in {option} cannot hold a password or a query.")
    return source


def _alias(text: str) -> tuple[str, Source]:
    name, equals, prefix = text.strip().partition("=")
    if not equals or not re.fullmatch(r"\w[\w.-]{0,95}", name, re.ASCII):
        raise UsageError(
            "Write --alias NAME=PREFIX, such as acme=s3://models/, where NAME could be an "
            "organisation's on the hub."
        )
    return name.lower(), _prefix(prefix, "--alias")


def _pattern(text: str) -> str:
    if not (text := text.strip()):
        raise UsageError("--public takes a pattern, such as 'org/*' or 's3://models/open/*'.")
    return text if text == "*" or "://" in text else f"hf://{text}"


def _rate(text: str) -> int:
    if re.search(r"(?i)bit|bps", text) or re.search(r"[kKMG]b/s", text):
        raise UsageError(f"--limit-rate counts bytes, not bits as in {shown(text)}. Write 5MB.")
    if rate := parse_size(text.strip().removesuffix("/s"), what="--limit-rate"):
        return rate
    raise UsageError("--limit-rate cannot be 0. Leave it out for no limit.")
