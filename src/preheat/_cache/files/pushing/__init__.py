"""Publishing a new revision of a model, on a server, in a bucket or in a folder."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from preheat._cache import filling
from preheat._cache.core import CacheCore
from preheat._cache.files.drafts import copying
from preheat._cache.files.pushing.payload import FilePayload, Payload
from preheat._cache.files.pushing.plain_files import plain_source, require_same
from preheat._cache.files.pushing.to_prefix import PrefixTarget
from preheat._cache.files.pushing.to_servers import ServersTarget
from preheat._cache.opened import OpenedModel
from preheat._errors import NotFoundError, OriginError, UsageError
from preheat._formats.pulling import FileFilter
from preheat._origins import Source, parse_destination, parse_source
from preheat._origins.revisions import PushedRevision, check_tag, split_tag
from preheat._transfer import CallContext
from preheat._units import shown

Location = str | os.PathLike[str]


class PushTarget(Protocol):
    """Where revisions are kept."""

    sent: list[int]
    """The size of each body that has gone there."""

    def revisions(self) -> list[PushedRevision]:
        """The newest first."""

    def push(self, payload: Payload, tag: str | None, keep: int | None) -> str:
        """Make these files the current revision, which it returns."""


class Pushed(NamedTuple):
    """What a push has done."""

    source: Source
    """Pinned."""
    size: int
    sent: int


def parse_target(text: Location) -> Source:
    """Understand a server's name, a bucket's prefix or a folder, which need not exist yet."""
    typed = str(text).strip(" '\"").lower()
    is_name = typed.startswith("preheat:/")
    if typed.startswith(("hf:/", "http:/", "https:/")):
        raise UsageError(
            "Give preheat://org/name for a server in PREHEAT_SERVERS, an s3://, gs:// or az:// "
            "prefix, or a folder. The hub and web servers cannot be pushed to."
        )
    place = parse_source(text) if is_name else parse_destination(text)
    if place.revision or place.path or place.variant or (not is_name and split_tag(place)[1]):
        raise UsageError(
            f"Cannot use {place}: give the model's name alone, with no `@` and no file. "
            "To name a revision, use --tag (in Python, tag=)."
        )
    return place


def _open(core: CacheCore, place: Source, call: CallContext) -> PushTarget:
    if core.is_offline(place):
        raise OriginError(f"Cannot reach {place}: Preheat is offline. Unset PREHEAT_OFFLINE.")
    return ServersTarget(core, place, call) if place.is_repo else PrefixTarget(place, call)


def list_revisions(core: CacheCore, place: Source, call: CallContext) -> list[PushedRevision]:
    if not (found := _open(core, place, call).revisions()):
        raise NotFoundError(f"Nothing has been pushed to {place}. Check the name.")
    return found


def push(
    core: CacheCore,
    model: Location | Mapping[str, Any],
    place: Source,
    call: CallContext,
    wanted: FileFilter,
    *,
    tag: str | None = None,
    keep: int | None = None,
    files: Location | None = None,
) -> Pushed:
    if tag is not None:
        check_tag(tag)
    if keep is not None and (type(keep) is not int or keep < 1):
        raise UsageError(f"Cannot keep {shown(keep)} revisions. Give a whole number from 1 up.")
    target = _open(core, place, call)

    def publish(payload: Payload) -> Pushed:
        pinned = place.at(target.push(payload, tag, keep))
        return Pushed(pinned, sum(file.size for file in payload.files), sum(target.sent))

    if isinstance(model, Mapping):
        from preheat._cache.files.pushing.tensors import TensorPayload, companions

        if any(wanted):
            raise UsageError("all, include and exclude choose a source's files, not tensors.")
        beside = {}
        if files is not None:
            source = parse_source(files)
            beside = companions(core, source, call, is_destination=source.base == place.base)
        return publish(TensorPayload(model, beside, call))
    if not isinstance(model, str | os.PathLike):
        raise UsageError(
            f"Cannot push a {type(model).__name__}. Give a source, or a dict of tensors such as "
            "model.state_dict()."
        )
    if files is not None:
        raise UsageError("files= goes with a dict of tensors. A source has its own.")
    source = parse_source(model)
    is_own = (source if source.is_repo else split_tag(source)[0]).base == place.base
    is_owners = is_own or source.scheme == "local"  # to push it is to say that it is finished

    def send(opened: OpenedModel, current: OpenedModel | None = None) -> Pushed:
        if plain := plain_source(core, opened, call, is_destination=is_own):
            pushed = None if is_own else opened
            return copying(core, plain, call, lambda it: send(it, pushed), vouched=is_owners)
        # A rollback gives the very revision, whatever was taken when that was pushed.
        is_rollback = is_own and (source.is_repo or opened.snapshot.is_pushed)
        if is_rollback and not (source.path or source.variant or any(wanted)):
            payload = FilePayload(opened, opened.snapshot.files, call, folder="")
        else:
            payload = FilePayload(opened, filling.whole_files(opened, call, wanted), call)
        try:
            if current is not None:
                require_same(payload, current)
            return opened.restarting(lambda: publish(payload))
        finally:
            opened.settle({})

    return copying(core, source, call, send, vouched=is_owners)
