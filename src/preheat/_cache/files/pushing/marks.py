"""Marks: empty files that say who is writing or removing a revision in a bucket or a folder.

No store has locks, so each first leaves a mark, and then looks for the other kind. Of two who
overlap, at least one sees the other: a remover then gives up, and a writer waits.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from preheat._cache.revisions import PushedPrefix
from preheat._errors import Error
from preheat._manifest import file_key
from preheat._origins.revisions import MARKS

LASTS = {"writing": 24 * 3600.0, "removing": 120.0, "failed": 0.0}
"""Seconds after which a mark of each kind is taken for a dead process's."""

_NAME = re.compile(r"([0-9a-f]{32})\.([0-9a-f]{0,32})-([1-9]\d{0,8})-[0-9a-f]{16}\.([a-z]+)")


class _Mark(NamedTuple):
    """Another's mark."""

    path: str
    revision: str
    kind: str
    is_alive: bool


class RevisionMarks:
    """The marks of one prefix."""

    def __init__(
        self, prefix: PushedPrefix, put: Callable[[str], None], delete: Callable[[str], None]
    ) -> None:
        self._prefix, self._put, self._delete = prefix, put, delete
        self._made: dict[str, float] = {}
        """When each of ours was made, by this machine's clock."""
        self._skew = 0.0
        """How far the store's clock is ahead of that."""

    @contextlib.contextmanager
    def held(self, revision: str, kind: str) -> Iterator[Callable[[], set[str]]]:
        """Gives a look at the kinds of mark that living processes have on the revision."""
        name = f"{MARKS}/{revision}.{_machine()}-{os.getpid()}-{os.urandom(8).hex()}"
        seen = list[_Mark]()

        def look() -> set[str]:
            seen[:] = [mark for mark in self._others() if mark.revision == revision]
            return {mark.kind for mark in seen if mark.is_alive}

        self._made[own := f"{name}.{kind}"] = time.time()
        self._put(own)
        try:
            yield look
        except BaseException:
            with contextlib.suppress(Error):
                self._put(f"{name}.failed")  # or nothing would lead to the files that are left
                self._delete(own)
            raise
        with contextlib.suppress(Error):
            for path in (*(mark.path for mark in seen if not mark.is_alive), own):
                self._delete(path)

    def abandoned(self) -> set[str]:
        """The revisions that someone has left half written or half removed."""
        return {mark.revision for mark in self._others() if not mark.is_alive}

    def _others(self) -> list[_Mark]:
        import psutil

        files = {f"{MARKS}/{file.path}": file for file in self._prefix.listed(MARKS)}
        for path in files.keys() & self._made:
            self._skew = files.pop(path).modified - self._made[path]
        marks, machine = [], _machine()
        for path, file in files.items():
            if (found := _NAME.fullmatch(file.path)) and (kind := found[4]) in LASTS:
                is_young = max(time.time() + self._skew - file.modified, 0) < LASTS[kind]
                has_ended = machine and found[2] == machine and not psutil.pid_exists(int(found[3]))
                marks.append(_Mark(path, found[1], kind, is_young and not has_ended))
        return marks


def _machine() -> str:
    """Equal for processes that can see each other's ids. Empty where that cannot be told."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return file_key(boot, os.readlink("/proc/self/ns/pid"))
    return ""
