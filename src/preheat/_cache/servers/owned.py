"""What servers own, their aliases and uploads, is `preheat://org/name` and never `hf://org/name`.

A store may hold such a model under `hf://`, as stores once did. It is read as `preheat://`, and is
never rewritten: the cache may be read-only, and its pulled folders have to stay where they are.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

from msgspec.structs import replace

from preheat._errors import Error, ServerOwnedError, UsageError
from preheat._formats.pins import stands_for
from preheat._manifest import File, Snapshot
from preheat._origins import Reader, Reply, Source

PADDING = "0" * 8
"""A server makes a commit of a fingerprint by adding this."""


def owned_error(source: Source) -> ServerOwnedError:
    return ServerOwnedError(
        f"{source.repo} is a Preheat server's own model, and hf:// stands for the hub's.\n"
        f"Write {source.under('preheat')}"
    )


def hub_spelling(name: str) -> str:
    return name.replace("preheat://", "hf://", 1) if name.startswith("preheat://") else name


def own_spelling(name: str) -> str:
    return name.replace("hf://", "preheat://", 1) if name.startswith("hf://") else name


def rightly_named(snapshot: Snapshot) -> Snapshot:
    """No hub gives its files' fingerprint as the commit, and a hub's listing has git's hashes."""
    revision, files = snapshot.revision, snapshot.files
    is_owned = revision.endswith(PADDING) and stands_for(revision[: -len(PADDING)], files)
    if is_owned and not any(file.blob for file in files):
        return replace(snapshot, name=own_spelling(snapshot.name))
    return snapshot


class ServerOrigin:
    """The servers as the last resort for their own models: asked even while they would rest."""

    host = "the Preheat servers"

    def __init__(
        self,
        readers: Callable[[str, File], Sequence[Reader]],
        failure: Callable[[dict[str, Error]], Error],
    ) -> None:
        """`readers` takes a revision. `failure` makes one error of the refusals, by host."""
        self._readers, self._failure = readers, failure

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        refusals = {}
        for reader in self._readers(revision, file):
            try:
                return reader.read(revision, file, start, end, timeout=timeout)
            except Error as error:
                refusals[reader.host] = error
        raise self._failure(refusals)

    def commit(self, *_: object, **__: object) -> NoReturn:
        raise UsageError("A server's own models cannot be listed. Name each model.")

    list = stat = commit
