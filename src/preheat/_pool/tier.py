"""What a pool's requests share."""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

from preheat._cache import CacheCore, OpenedModel
from preheat._cache.following import SourceWatch, is_told, mark_followed, remove_superseded
from preheat._cache.history import counted
from preheat._errors import Error, NoSpaceError, NotFoundError, StoreError, UsageError, warn
from preheat._frameworks import Target
from preheat._manifest import File
from preheat._origins import Source
from preheat._plans.layers import layers_of, wants_in
from preheat._pool import memory
from preheat._pool.residents import LayerClaim, ResidentLayer, ResidentModel, Residents, StoredAs
from preheat._selection import Selection
from preheat._system.forks import renewed_in_child
from preheat._system.threads import spawn
from preheat._transfer import CallContext, Priority, spans_by_key

_SHORTEST_WAIT = 1.0  # of a check that goes on
_LATELY = 1.0  # at least


@dataclass(eq=False)
class SourceHead:
    """The revision that a source leads to. Each move makes a new one, a move back too."""

    model_id: str


class OvertakenError(Exception):
    """The source has moved to another revision since this one was resolved. Either may be newer."""


class MemoryTier:
    """A pool's residents, and the lock on them, which is never held over I/O."""

    def __init__(
        self,
        core: CacheCore,
        target: Target,
        residents: Residents,
        timeout: float,
        check_every: float,
    ) -> None:
        self.core, self.target, self.residents = core, target, residents
        self.timeout, self._check_every = timeout, check_every
        self.changed = renewed_in_child(threading.Condition())
        self._turns: weakref.WeakValueDictionary[Hashable, threading.Semaphore]
        self._turns = weakref.WeakValueDictionary()
        self._fetched: dict[Source, tuple[OpenedModel, float]] = {}
        self.heads: dict[Source, SourceHead] = {}
        self._is_closed = False
        for request in counted(core.history.read()):
            residents.record(request, request.time, request.weight)

    def find(self, source: Source, selection: Selection, user: Hashable) -> LayerClaim | None:
        """A claim on a selection that was used before and is still resident. It never waits."""
        with self.changed:
            model = self.residents.by_source.get(source)
            wanted = model and model.selections.get(selection)
            if not (model and wanted and all(name in model.layers for name in wanted.names)):
                return None
            self.keep_current(source, model)
            return self.residents.serve(model, wanted, user, time.time())

    def turn(self, key: Hashable) -> threading.Semaphore:
        """What equal requests take in turn, so that they share one load."""
        with self.changed:
            return self._turns.setdefault(key, threading.Semaphore())

    def lend(self, claim: LayerClaim) -> bool:
        """Give a claim its tensors. If a layer has changed, retire that and release the claim."""
        try:
            framework = self.target.framework()
            framework.synchronize()
            spoilt = [
                layer
                for layer in claim.layers
                if any(memory.was_changed(framework, contents) for contents in layer.contents)
            ]
            if not spoilt:
                kept = [contents for layer in claim.layers for contents in layer.contents]
                claim.tensors = memory.lend(framework, kept, dict.fromkeys(claim.names))
                for held in claim.ties.keys() & claim.tensors.keys():
                    claim.tensors |= dict.fromkeys(claim.ties[held], claim.tensors.pop(held))
                return True
            self.retire(spoilt)
        except BaseException:
            self.release(claim)
            raise
        self.release(claim)
        return False

    def release(self, claim: LayerClaim) -> None:
        claim.tensors.clear()
        self._let_go(lambda: self.residents.release(claim))

    def clear(self) -> None:
        self._let_go(lambda: self.residents.retire(self.residents.layers - self.residents.in_use()))

    def retire(self, layers: Collection[ResidentLayer]) -> None:
        self._let_go(lambda: self.residents.retire(self.residents.layers.intersection(layers)))

    def retire_overruled(self, model: ResidentModel) -> None:
        """Let go of layers whose bytes the store has since replaced, as it does wrong ones."""
        with self.changed:
            layers = () if model.opened.is_local else set(model.layers.values())
            parts = [(layer, was) for layer in layers for was in layer.stored_as if was.blocks]
        now: dict[File, tuple[bytes, dict[int, bytes]]] = {}
        for file in {was.file for _, was in parts}:
            state = model.opened.content.state(file, checked=False)
            now[file] = state.generation, {block.offset: block.digest for block in state.blocks()}
        self.retire([layer for layer, was in parts if _differs(was, *now[was.file])])

    def supersede(
        self, source: Source, opened: OpenedModel, seen: SourceHead | None, *, ahead: bool = False
    ) -> None:
        """Requests for `source` get `opened` from now on. Those under way keep what they have.

        `seen` is its head from before `opened` was resolved. A check has fetched it `ahead`.
        """

        def move() -> list[ResidentLayer]:
            head = self.heads.get(source)
            if head is None or head.model_id != opened.id:
                if head is not seen:
                    raise OvertakenError
                self.heads[source] = SourceHead(opened.id)
                self._fetched.pop(source, None)
                if ahead:
                    self._fetched[source] = opened, time.monotonic()
            return self.residents.supersede(source, opened)

        self._let_go(move)

    def _let_go(self, change: Callable[[], Collection[ResidentLayer]]) -> None:
        """Change the accounts under the lock, and free the layers that this leaves to no one."""
        with self.changed:
            gone = change()
            self.changed.notify_all()
        self.free(gone)

    def free(self, gone: Collection[ResidentLayer]) -> None:
        """Outside the lock: unmapping gigabytes takes a while."""
        if layers := list(gone):
            framework = self.target.framework()
            # A request that has ended may have left work queued, on streams that only it knows.
            framework.synchronize()
            for layer in layers:
                layer.contents = []
            framework.release_memory()

    def close(self) -> None:
        """For a pool that was dropped."""
        self._is_closed = True
        self.free(self.residents.layers)

    def keep_current(self, source: Source, model: ResidentModel, *, is_fresh: bool = False) -> None:
        """Start a check if one is due. The caller has the lock."""
        if source not in model.checked or source in model.checking:
            return
        is_due = not is_fresh and time.monotonic() - model.checked[source] >= self._check_every
        if is_due or (is_told(self.core, source) and self._check_every < math.inf):
            spawn(lambda: self._check(source, model), "pool-check")
            model.checking.add(source)

    def take_fetched(self, source: Source) -> OpenedModel | None:
        """The revision that a check has lately fetched for `source`, so that no request waits for
        one that has come since."""
        opened, when = self._fetched.pop(source, (None, 0.0))
        return opened if time.monotonic() - when < max(self._check_every, _LATELY) else None

    def _check(self, source: Source, model: ResidentModel) -> None:
        """Take up mended bytes at once, and a new revision once it is on this machine.

        Where a server tells of new revisions, this goes on for as long as the model is resident.
        """

        def is_resident() -> bool:
            return source in model.checked and not self._is_closed

        call = CallContext(priority=Priority.BACKGROUND)
        try:
            self.retire_overruled(model)
            if source.is_pinned:
                return
            if source not in model.watches:
                watch = SourceWatch(self.core, source, model.opened, call, copies=False)
                model.watches[source] = watch
            watch = model.watches[source]
            while not self._move(source, model, watch, call):
                if not is_told(self.core, source):
                    return
                watch.wait(max(self._check_every, _SHORTEST_WAIT), is_resident)
                if not is_resident():
                    return
                self.retire_overruled(model)
        except Error as error:
            warn(f"The pool goes on with {model.opened.source}. {error}")
        finally:
            with self.changed:
                model.checking.discard(source)
                if source in model.checked:
                    model.checked[source] = time.monotonic()

    def _move(
        self, source: Source, model: ResidentModel, watch: SourceWatch, call: CallContext
    ) -> bool:
        """Whether there was a new revision, which requests then get."""

        def fetch(opened: OpenedModel, selection: Selection) -> None:
            wants = wants_in(layers_of(opened.checkpoint(call), selection, call))
            opened.content.fill(wants, call)
            opened.settle(spans_by_key(wants))

        seen = self.heads.get(source)
        try:
            if not (offered := watch.look()):
                return False
            with offered[0] as opened:
                for selection in list(model.selections):
                    # What the cache cannot keep, or the revision lacks, is its request's to find.
                    with contextlib.suppress(NoSpaceError, StoreError, NotFoundError, UsageError):
                        opened.restarting(functools.partial(fetch, opened, selection))
        except Error as error:
            watch.warn_once(f"The pool goes on with {model.opened.source}. {error}")
            return False
        mark_followed(model.opened)  # which a request may have brought
        remove_superseded(self.core, opened)  # while the one before it is still in use
        if source in model.checked:  # or it was evicted, or a request has moved further
            with contextlib.suppress(OvertakenError):
                self.supersede(source, opened, seen, ahead=True)
        return True


def _differs(was: StoredAs, generation: bytes, digests: dict[int, bytes]) -> bool:
    """Blocks that were only evicted say nothing. A mended file has a new generation."""
    if any(digests.get(block.offset, block.digest) != block.digest for block in was.blocks):
        return True
    is_there = all(block.offset in digests for block in was.blocks)
    return is_there and was.generation not in (b"", generation)
