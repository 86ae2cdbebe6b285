"""Each new version of a source in turn, fetched when the last one has been dealt with."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, Self, TypeVar

from preheat._cache import filling
from preheat._cache.core import CacheCore
from preheat._cache.following.superseded import in_use, remove_superseded
from preheat._cache.following.watch import NotYetError, SourceWatch, is_told
from preheat._cache.opened import OpenedModel
from preheat._errors import (
    CancelledError,
    ChangedError,
    Error,
    IntegrityError,
    NoSpaceError,
    NotCachedError,
    NotFoundError,
    OriginError,
    UsageError,
)
from preheat._frameworks import Target
from preheat._model import Model
from preheat._model.held_lease import HeldLease
from preheat._origins import Source
from preheat._selection import Selection
from preheat._system.forks import renewed_in_child
from preheat._transfer import CallContext, Job, ProgressOption, new_call, watched
from preheat._units import shown

T = TypeVar("T")

_CHECK_EVERY = 5.0
_CHECK_HUB_EVERY = 30.0  # the hub allows an address a few hundred requests in five minutes
_SHORTEST_CHECK = 0.01
_FIRST_RETRY = 0.2
_LONGEST_RETRY = 600.0  # for a revision that is damaged: each try fetches it again


class _Version(Generic[T]):
    """A revision that a follower has fetched, and what keeps it in the cache."""

    result: T

    def __init__(self, opened: OpenedModel, call: CallContext) -> None:
        self.opened, self._in_use = opened, in_use(opened)
        files = opened.content.files
        opened.checkpoints(call)  # which name its files
        self.spared = HeldLease(opened.core.lease(files[it].key for it in opened.record.paths))
        """From a budget's evictions, since it is the base of the next one's deltas."""

    def close(self) -> None:
        self.spared.close()
        self._in_use.close()
        self.opened.content.close()


class Follower(Generic[T]):
    """A source's versions, for `for` or `async for`. `preheat.follow` gives one.

    Each step waits until the source has a version other than the last one, and fetches it.
    """

    def __init__(
        self,
        core: CacheCore,
        source: Source,
        fetch: Callable[[OpenedModel, CallContext], T],
        *,
        check_every: float | None = None,
        progress: ProgressOption = None,
    ) -> None:
        if source.is_pinned:
            raise UsageError(f"{source} is pinned, so it never moves. Follow {source.at('')}")
        if source.scheme == "preheat" and not (
            core.servers.serve(source) or core.is_offline(source)
        ):
            raise UsageError(
                f"{source} is a server's own. Set PREHEAT_SERVERS to that server's URL."
            )
        if check_every is None:
            check_every = _CHECK_HUB_EVERY if source.scheme == "hf" else _CHECK_EVERY
        if not isinstance(check_every, int | float) or not 0 <= check_every < threading.TIMEOUT_MAX:
            raise UsageError(f"Cannot use check_every {shown(check_every)}. Give seconds.")
        new_call(progress, "")  # which refuses a wrong option now
        self._core, self._source, self._fetch, self._progress = core, source, fetch, progress
        self._check_every = max(check_every, _SHORTEST_CHECK)
        self._lock = renewed_in_child(threading.RLock())  # a signal's handler may cancel
        self._job: Job | None = None
        self._is_cancelled = False
        self._versions: list[_Version[T]] = []
        """The last one that was given out, after the one before it."""

    def __repr__(self) -> str:
        return f"<preheat.Follower {self._source}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        with contextlib.suppress(CancelledError), self._step() as (job, found):
            job.wait()
            return self._give(found[0])
        raise StopIteration

    async def __anext__(self) -> T:
        with contextlib.suppress(CancelledError), self._step() as (job, found):
            await job
            return self._give(found[0])
        raise StopAsyncIteration

    def cancel(self) -> None:
        """Stop, from any thread. A loop that is waiting ends. What was given stays valid."""
        with self._lock:
            self._is_cancelled = True
            job, versions, self._versions = self._job, self._versions, []
        if job is not None:
            job.cancel()
        for version in versions:
            version.close()

    @contextlib.contextmanager
    def _step(self) -> Iterator[tuple[Job, list[_Version[T]]]]:
        """Its thread changes nothing of the follower, so a step that is given up loses nothing."""
        call, found = CallContext(), list[_Version[T]]()
        with self._lock:
            if self._job is not None:
                raise UsageError(
                    "This follower is being waited for already. Make one for each loop."
                )
            current = self._versions[-1] if self._versions else None
            if self._is_cancelled:
                raise CancelledError
            job = self._job = Job(call, lambda: found.append(self._find(current, call)))
            if self._is_cancelled:
                job.cancel()
        try:
            yield job, found
        except (KeyboardInterrupt, SystemExit):
            job.cancel()
            raise
        finally:
            self._job = None

    def _give(self, version: _Version[T]) -> T:
        with self._lock:
            kept = [] if self._is_cancelled else [*self._versions[-1:], version]
            gone, self._versions = [it for it in (*self._versions, version) if it not in kept], kept
        for each in gone:
            each.close()
        if not kept:
            raise CancelledError
        for earlier in kept[:-1]:
            earlier.spared.close()
            earlier.opened.content.close()
        return version.result

    def _find(self, current: _Version[T] | None, call: CallContext) -> _Version[T]:
        if current is not None:
            remove_superseded(self._core, current.opened)
        watch = SourceWatch(self._core, self._source, current.opened if current else None, call)
        retry, failed = 0.0, ""
        while True:
            pause, offered = self._check_every, list[OpenedModel]()
            try:
                if version := self._first_fetched(offered := watch.look(), call):
                    return version
            except Error as error:
                call.check()
                if current is None and not self._may_pass(error):
                    raise
                if current is not None and isinstance(error, NoSpaceError):
                    current.spared.close()
                doing = f"Staying on {current.opened.source}" if current else "Waiting"
                if not isinstance(error, ChangedError):  # a newer one has overtaken it
                    watch.warn_once(f"{doing} until {self._source} can be fetched. {error}")
                revision = offered[0].snapshot.revision if offered else ""
                longest = min(pause, _CHECK_EVERY) if is_told(self._core, self._source) else pause
                longest = _LONGEST_RETRY if isinstance(error, IntegrityError) else longest
                retry = min(2 * retry if retry and revision == failed else _FIRST_RETRY, longest)
                pause, failed = retry, revision
            watch.wait(pause)

    def _may_pass(self, error: Error) -> bool:
        """Whether the reason that there is no first version yet is one that time may mend."""
        is_offline = self._core.is_offline(self._source)
        return isinstance(error, NotYetError | OriginError) and not is_offline

    def _first_fetched(self, offered: list[OpenedModel], call: CallContext) -> _Version[T] | None:
        for opened in offered:
            try:
                return self._fetched(opened, call)
            except (NotCachedError, NotFoundError):
                if opened is offered[-1]:
                    raise
        return None

    def _fetched(self, opened: OpenedModel, call: CallContext) -> _Version[T]:
        with opened, watched(self._progress, str(self._source)) as fetching:
            call.attach(fetching.cancel)
            try:
                version = _Version[T](opened, fetching)
                try:
                    version.result = self._fetch(opened, fetching)
                except BaseException:
                    version.close()
                    raise
            finally:
                call.detach(fetching.cancel)
        is_offline = opened.snapshot.imported or self._core.is_offline(self._source)
        opened.content.readers.offline = is_offline  # the origin may come back
        return version


def follow_models(
    core: CacheCore,
    source: Source,
    selection: Selection,
    target: Target,
    check_every: float | None,
    progress: ProgressOption,
) -> Follower[Model]:
    def fetch(opened: OpenedModel, call: CallContext) -> Model:
        checkpoint = opened.checkpoint(call)
        if selection.is_all:
            checkpoint.restarting(lambda: checkpoint.pick(selection, call), call)
            filling.with_whole_files(
                opened, call, None, lambda it: filling.fill_whole(opened, it, call)
            )
            opened.settle({})
        else:
            filling.fill_selection(opened, selection, call)
        return Model(checkpoint, str(opened.source), target, opened, selection)

    return Follower(core, source, fetch, check_every=check_every, progress=progress)
