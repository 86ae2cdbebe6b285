"""Listings: the checks that every one passes, and the folders in one."""

import re
from collections.abc import Iterable

from preheat._errors import FormatError
from preheat._manifest import MAX_FILE_SIZE, MAX_FILES, File, is_safe_path


def checked(file: File, where: str) -> File:
    if not is_safe_path(file.path):
        raise FormatError(
            f"{where} lists a file named {file.path[:200]!r}, which could lead outside the "
            "model's folder. Rename or remove it."
        )
    if not 0 <= file.size <= MAX_FILE_SIZE:
        raise FormatError(
            f"{where} says that {file.path} has {file.size:,} bytes. The limit is "
            f"{MAX_FILE_SIZE:,}."
        )
    return file


def check_count(count: int, where: str) -> None:
    if count > MAX_FILES:
        raise FormatError(
            f"{where} holds more than {MAX_FILES:,} files. Name the folder of one model."
        )


def folders_of(paths: Iterable[str]) -> set[str]:
    """Every folder that holds one of these files, at any depth."""
    return {path[: slash.start()] for path in paths for slash in re.finditer("/", path)}


def collect(files: Iterable[File], where: str) -> list[File]:
    """The files in order of path. It stops asking for more as soon as there are too many."""
    found = {}
    for count, file in enumerate(files, 1):
        check_count(count, where)
        found[file.path] = checked(file, where)
    return [found[path] for path in sorted(found)]
