"""Pushing to Preheat servers: which of them has the name, and what the pusher keeps afterwards."""

import contextlib
from typing import NamedTuple

from msgspec.structs import replace

from preheat._cache import inventory, upkeep
from preheat._cache.core import CacheCore
from preheat._cache.files.pushing.payload import OutgoingFile, Payload
from preheat._cache.files.pushing.sending import ServerPush, ask
from preheat._cache.opened import OpenedModel
from preheat._cache.servers.stamps import SeenPush, stamp_after
from preheat._errors import AccessError, Error, NotFoundError, OriginError
from preheat._manifest import Block, Level, Snapshot, file_key
from preheat._origins import FileReader, Source
from preheat._origins.push_messages import RevisionsReply, hashed_file
from preheat._origins.revisions import PushedRevision
from preheat._origins.server import Server, token_setting
from preheat._system import disk
from preheat._system.threads import parallel
from preheat._transfer import SMALL_READS, CallContext, Layout


class _Answer(NamedTuple):
    """What one server says of a name. None if it has never heard of it."""

    server: Server
    reply: RevisionsReply | None


class ServersTarget:
    """A name on the servers in `PREHEAT_SERVERS`."""

    def __init__(self, core: CacheCore, place: Source, call: CallContext) -> None:
        self._core, self._place, self._call = core, place, call
        self.sent = list[int]()

    def _answers(self, *, to_write: bool) -> list[_Answer]:
        """In the order in which a load asks them."""
        query = {"source": str(self._place)} | ({"brief": "1"} if to_write else {})

        def answer(server: Server) -> _Answer:
            writes = to_write and not server.is_discovered
            try:
                reply = ask(server, "GET", "revisions", query, RevisionsReply, writes=writes)
            except Error as error:
                # A member may be gone at any time, and is then like one that was not found.
                is_gone = server.is_discovered or (to_write and not server.id)
                if not (is_gone or isinstance(error, NotFoundError)):
                    raise
                reply = None
            return _Answer(server, reply)

        if not (watches := self._core.servers.ranked(file_key(self._place.name), insist=True)):
            raise OriginError(
                f"{self._place} is a name on a Preheat server, and none answers.\n"
                "Set PREHEAT_SERVERS to that server's URL."
            )
        return parallel(answer, [watch.server for watch in watches], SMALL_READS)

    def revisions(self) -> list[PushedRevision]:
        """Those of every home. Only the one that was pushed to last has the current one."""
        replies = [reply for _, reply in self._answers(to_write=False) if reply and reply.revisions]
        if not (replies and replies[0].home):
            return replies[0].revisions if replies else []
        found = dict[str, PushedRevision]()
        for reply in sorted((it for it in replies if it.home), key=lambda it: -it.stamp):
            taken = {tag for it in found.values() for tag in it.tags}
            for it in reply.revisions:
                tags = [tag for tag in it.tags if tag not in taken]
                other = replace(it, current=it.current and not found, tags=tags)
                found.setdefault(it.revision, other)
        return list(found.values())

    def _homes(self, answers: list[_Answer]) -> tuple[list[Server], bool]:
        """The servers that have the name, or else those that may be given it, and which it is."""
        homes = [server for server, reply in answers if reply and reply.home]
        down = [it.host for it in self._core.servers.fleet.down() if not it.is_discovered]
        if down and not (len(homes) == 1 and self._is_only(homes[0])):
            raise OriginError(
                f"The server {down[0]} does not answer, and it may have {self._place}. "
                "Push once it is back, or take it out of PREHEAT_SERVERS."
            )
        if homes:
            return homes, True
        # No one knows who is missing from the members that were found, but their caches may tell.
        is_known = any(reply for _, reply in answers) or any(
            record.name == self._place.name for record in self._core.catalog.models()
        )
        fit = [server for server, _ in answers if not (is_known and server.is_discovered)]
        if not fit:
            raise OriginError(
                f"{self._place} has been pushed to a server that does not answer now. Push once it "
                "is back or, to move the name, put its new server's URL in PREHEAT_SERVERS."
            )
        return sorted(fit, key=lambda server: server.is_discovered), False

    def _is_only(self, server: Server) -> bool:
        """Whether this cache's last push of the name went to that server and to no other."""
        return self._core.records.get(self._record("homes")) == server.id.encode()

    def _record(self, what: str) -> str:
        return f"pushes/{file_key(self._place.name)}-{what}"

    def push(self, payload: Payload, tag: str | None, keep: int | None) -> str:
        if not token_setting("PREHEAT_WRITE_TOKEN"):
            raise AccessError(f"To push to {self._place}, set PREHEAT_WRITE_TOKEN to the server's.")
        try:
            servers, have_it = self._homes(answers := self._answers(to_write=True))
        except OriginError:  # one lost request is not to end a trainer
            servers, have_it = self._homes(answers := self._answers(to_write=True))
        payload.hash(file for file in payload.files if not file.sha256)
        pushes = [ServerPush(self._core, it, self._place, payload, self._call) for it in servers]
        if not have_it:
            pushes = [_first_writable(pushes)]
        ids = " ".join(push.server.id for push in pushes)
        for push in pushes:
            push.stage()
        seen = self._core.servers.seen_pushes
        stamp = stamp_after(seen.last(self._place).stamp, *(it.stamp for _, it in answers if it))
        [pinned, *_] = [push.publish(tag, keep, stamp) for push in pushes]
        for branch in {self._place, self._place.at(tag or "")}:
            seen.note(branch, SeenPush(stamp, pinned.revision))
        self.sent += (size for push in pushes for size in push.sent)
        with contextlib.suppress(Error):  # the push is done, and this only saves time
            self._core.records.put(self._record("homes"), ids.encode())
            if any(file.hashed for file in payload.files):  # a rollback has read nothing
                self._keep_as_base(pinned, payload)
        return pinned.revision

    def _keep_as_base(self, pinned: Source, payload: Payload) -> None:
        """Have the cache hold this revision for the next push's deltas, in place of the last."""
        core = self._core
        files = {it: hashed_file(it.path, it.size, it.sha256) for it in payload.files}
        ordered = tuple(sorted(files.values(), key=lambda file: file.path))
        snapshot = Snapshot(pinned.name, pinned.revision, ordered)
        with OpenedModel(core, pinned, core.brought(snapshot, FileReader(""))) as opened:
            is_users = core.catalog.model(opened.id) is not None
            opened.own(ordered)  # first, so that the files which it shares with the last one stay
            self._drop_base(unless=pinned.revision)
            if not is_users:
                core.records.put(self._record("base"), pinned.revision.encode())
            state = opened.content.state
            new = {it: f for it, f in files.items() if it.hashed and not state(f).has()}
            free = disk.free_space(core.settings.path)
            if free is not None and 2 * sum(file.size for file in new) > free:
                return

            def copy(it: OutgoingFile) -> None:
                # Only the server's digests, or the SHA-256, are to vouch for them in a load.
                blocks = [
                    Block(b.offset, b.size, b.digest, Level.FIRST_USE) for b in it.manifest.blocks
                ]
                layout = Layout(new[it], it.layout.header, it.layout.head)
                opened.content.put(layout, blocks, payload.checked(it, blocks))

            parallel(copy, list(new), 4)

    def _drop_base(self, *, unless: str) -> None:
        """One that was also loaded by its name, pulled or pinned here is the user's."""
        core = self._core
        last = (core.records.get(self._record("base")) or b"").decode(errors="replace")
        if last and last != unless and last not in core.catalog.revisions(self._place):
            with core.store.exclusive():
                models = inventory.held_models(core)
                base = (it for it in models if it.source == self._place.at(last))
                upkeep.remove_idle(
                    core, [it for it in base if not (it.is_kept or it.folder)], models
                )


def _first_writable(pushes: list[ServerPush]) -> ServerPush:
    for push in pushes[:-1]:
        with contextlib.suppress(AccessError):
            push.missing()
            return push
    return pushes[-1]
