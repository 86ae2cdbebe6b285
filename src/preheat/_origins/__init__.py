"""Where files come from: the hub, buckets, web servers and this machine.

Importing this package, parsing a source and opening an origin load no network library and make no
request.
"""

from collections.abc import Iterable

from preheat._errors import UsageError
from preheat._manifest import is_safe_path
from preheat._origins.base import Origin, Reader, Reply
from preheat._origins.bucket import BucketOrigin
from preheat._origins.hub import HubOrigin
from preheat._origins.hub_cache import HubCacheRepo, hub_cache_file
from preheat._origins.local import FileReader, LocalOrigin
from preheat._origins.parsing import parse_destination, parse_source
from preheat._origins.source import Source
from preheat._origins.web import WebOrigin

__all__ = [
    "FileReader",
    "HubCacheRepo",
    "LocalOrigin",
    "Origin",
    "Reader",
    "Reply",
    "Source",
    "hub_cache_file",
    "open_origin",
    "parse_destination",
    "parse_source",
    "upload",
]


def open_origin(source: Source, *, hf_token: str | None = None) -> Origin:
    """The origin of the files under `source.base`."""
    match source.scheme:
        case "hf":
            return HubOrigin(source, hf_token)
        case "http":
            return WebOrigin(source)
        case _:
            return _writable_origin(source)


def upload(source: Source, path: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Write one file under `source.base`: all of it, or nothing. A chunk's memory may be reused."""
    if source.scheme in ("hf", "preheat", "http"):
        raise UsageError(
            f"Cannot write to {source.name}. Give a local folder, or an s3://, gs:// or az:// "
            "prefix."
        )
    if not is_safe_path(path):
        raise UsageError(f"Cannot write {path!r}: it does not lie inside {source.base}.")
    _writable_origin(source).upload(path, chunks)


def _writable_origin(source: Source) -> LocalOrigin | BucketOrigin:
    if source.scheme == "local":
        return LocalOrigin(source)
    return BucketOrigin(source)
