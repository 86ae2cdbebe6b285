"""The revisions that `push` makes: their names, and where a bucket or a folder has each part.

docs/internals/formats.md has the layout.
"""

import re
from dataclasses import replace

import msgspec

from preheat._errors import UsageError
from preheat._manifest import File
from preheat._origins.source import Source, looks_like_file
from preheat._units import shown

POINTER = "preheat-current.json"  # it sorts before `FOLDER`, so a listing can stop at it
FOLDER = "revisions"
TAGS, MARKS = f"{FOLDER}/tags", f"{FOLDER}/marks"

_TAG = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_TAGGED = re.compile(rf"(.*/[^/]*[^/])@({_TAG})", re.DOTALL)
_OWN = re.compile(
    rf"(?:\A|/)(?:{re.escape(POINTER)}\Z|{TAGS}/|{MARKS}/|{FOLDER}/[0-9a-f]{{32}}(?:/|\.json\Z))"
)


class PushedRevision(msgspec.Struct, frozen=True):
    """One revision of a pushed model, as `ls --remote` lists it."""

    revision: str
    pushed: float
    """Seconds since the epoch."""
    size: int
    current: bool
    tags: list[str]


def check_tag(tag: object) -> None:
    if (
        not isinstance(tag, str)
        or not re.fullmatch(_TAG, tag)
        or re.fullmatch(r"main|[0-9a-fA-F]{32}|[0-9a-fA-F]{40}|.*\.\..*|.*\.", tag)
        or looks_like_file("s3", tag)
    ):
        raise UsageError(
            f"Cannot use the tag {shown(tag)}. Give up to 64 letters, digits, `.`, `-` and `_`, "
            "such as v2 or step-1200, that cannot be taken for `main`, a revision or a file."
        )


def split_tag(source: Source) -> tuple[Source, str]:
    """For `PREFIX@TAG`, the prefix and the tag. Only a listing tells it from a folder so named."""
    inside = source.base.partition("://")[2] or source.base
    if source.scheme == "http" or not (found := _TAGGED.fullmatch(inside)):
        return source, ""
    return replace(source, base=source.base.removesuffix(f"@{found[2]}")), found[2]


def record_path(revision: str) -> str:
    return f"{FOLDER}/{revision}.json"


def tag_path(tag: str) -> str:
    return f"{TAGS}/{tag}.json"


def location(source: Source, file: File) -> tuple[Source, str]:
    """The folder that has one of the source's files, and the file's path from there."""
    if not file.pushed:
        return source, file.path
    return split_tag(source)[0], f"{FOLDER}/{file.pushed}/{file.path}"


def belongs_to_push(path: str) -> bool:
    """Such a file counts only through a pointer: it may be of a revision that is half written."""
    return _OWN.search(path) is not None


def beyond(revisions: list[PushedRevision], keep: int) -> list[PushedRevision]:
    """Those that `--keep` lets go, of a list with the newest first."""
    return [it for it in revisions[keep:] if not (it.current or it.tags)]
