"""A client hands its fetch to the member that has the same cache, and watches the store fill."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Annotated

import msgspec

from preheat._cache.servers.swarm import JSON
from preheat._errors import Error
from preheat._origins import Source
from preheat._origins.server import PENDING, Server
from preheat._system.threads import spawn
from preheat._transfer import Priority, SharedFile

_FIRST_POLL, _LAST_POLL = 0.01, 0.1  # a long fetch is looked at less often
_Offset = Annotated[int, msgspec.Meta(ge=0)]


class FileOrder(msgspec.Struct):
    """What a client wants its member to put in their cache, of one file."""

    key: str
    ranges: list[tuple[_Offset, _Offset]]
    """In the order in which they are wanted."""
    whole: bool = False
    """With these, the cache has all of it, and it is to be hashed."""


class FetchOrder(msgspec.Struct):
    """The body of `POST /v1/fetches`."""

    files: dict[str, FileOrder]
    """By path."""
    priority: Priority = Priority.FOREGROUND


class FetchReply(msgspec.Struct):
    """The paths that are done."""

    done: list[str]


class Delegation:
    """One transfer's files, while the member fills them."""

    def __init__(
        self,
        member: Server,
        source: Source,
        files: Sequence[SharedFile],
        take_back: Callable[[Sequence[SharedFile]], object],
    ) -> None:
        """`take_back` is given what the member has not brought, for whatever reason."""
        self._member, self._query = member, {"source": str(source)}
        self._files, self._take_back = files, take_back
        self._ended = threading.Event()

    def start(self) -> None:
        for file in self._files:
            file.delegate(True)
        spawn(self._ask, "delegation")
        spawn(self._watch, "delegation")

    def _ask(self) -> None:
        left = {
            it.file.path: FileOrder(it.file.key, it.order, it.will_be_whole) for it in self._files
        }
        first, decode = self._files[0], functools.partial(msgspec.json.decode, type=FetchReply)
        try:
            while left and not first.is_stopped:
                body = msgspec.json.encode(FetchOrder(left, first.call.priority))
                response = self._member.request(
                    "POST", "fetches", self._query, what="a fetch", headers=JSON, body=body
                )
                if response.status == PENDING:
                    response.discard()
                    continue
                if response.status != 200:  # it has no peers, so there is nothing to gain
                    return response.discard()
                for path in self._member.decode(response, decode).done:
                    left.pop(path, None)
        except Error:
            pass  # asking for the bytes will show what is wrong, and go on to the next resort
        finally:
            self._ended.set()

    def _watch(self) -> None:
        files, has_ended, pause = self._files, False, _FIRST_POLL
        try:
            while not has_ended:
                has_ended, pause = self._ended.wait(pause), min(pause * 1.2, _LAST_POLL)
                for file in files:
                    if has_ended or not file.state.has():
                        file.refresh()
            for file in files:
                file.delegate(False)
            if lacking := [file for file in files if file.lacks]:
                self._take_back(lacking)
        except BaseException as error:
            files[0].fail(error)
