"""Fetching to keep: a selection, or the whole model and its folder."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from preheat import _formats
from preheat._cache import folders
from preheat._cache.follower_marks import giving_out
from preheat._cache.opened import OpenedModel
from preheat._errors import (
    AccessError,
    ChangedError,
    FormatError,
    NotFoundError,
    OriginError,
    warn,
)
from preheat._formats.names import folder_of, indexed_name
from preheat._formats.pulling import FileFilter, Pull
from preheat._manifest import MANIFEST_SUFFIX, File
from preheat._model import Picked, Use, wants_of
from preheat._origins.revisions import location
from preheat._selection import Selection
from preheat._spans import Spans
from preheat._system.threads import parallel
from preheat._transfer import (
    SMALL_READS,
    CallContext,
    Layout,
    SnapshotContent,
    Want,
    spans_by_key,
    spans_of,
)
from preheat._units import format_size, printable

T = TypeVar("T")

_MAX_NAMED = 8  # of the files that are left out for one reason
_LARGEST_SMALL = 64 << 20  # twice the largest tokenizers


def whole_files(
    opened: OpenedModel, call: CallContext, wanted: FileFilter | None = None
) -> list[File]:
    """Every file that the model's folder needs.

    A user's own call gives `wanted`, and is told on stderr what is left out.
    """
    found = opened.sort_files(wanted or FileFilter(), call)
    if wanted is not None and found.left_out and sys.stderr is not None:
        print(printable(_left_out(opened, found), lines=True), file=sys.stderr, flush=True)
    files = [opened.content.files[path] for path in found.taken]
    opened.own(
        f for f in files if not opened.content.readers.offline or opened.content.state(f).has()
    )
    return files


def _left_out(opened: OpenedModel, found: Pull) -> str:
    """A line for each reason, in which a folder stands for its files if none of them is taken."""
    used = set[str]()
    for path in found.taken:
        while (path := folder_of(path)) and path not in used:
            used.add(path)
    sizes: dict[str, dict[str, int]] = {}
    for path, why in sorted(found.left_out.items()):
        name, size = path, opened.content.files[path].size
        while (path := folder_of(path)) and path not in used:
            name = f"{path}/"
        by_name = sizes.setdefault(why, {})
        by_name[name] = by_name.get(name, 0) + size
    lines = [f"Left out of {opened.asked.at('')} (--all or --include GLOB takes them):"]
    for why, by_name in sizes.items():
        named = sorted(by_name, key=lambda name: -by_name[name])
        more = f" and {len(named) - _MAX_NAMED:,} more" if len(named) > _MAX_NAMED else ""
        total = format_size(sum(by_name.values()))
        lines.append(f"  {', '.join(named[:_MAX_NAMED])}{more} ({total}): {why}")
    return "\n".join(lines)


def with_whole_files(
    opened: OpenedModel,
    call: CallContext,
    wanted: FileFilter | None,
    action: Callable[[list[File]], T],
) -> T:
    """`action` on `whole_files`.

    A folder that is older than its list of files may lack some that a pull takes now. With the
    origin out of reach it stays as usable as it was.
    """
    files = whole_files(opened, call, wanted)
    try:
        return action(files)
    except (OriginError, AccessError) as error:
        record = opened.core.catalog.model(opened.id)
        folder = record and not record.pulled and opened.pulled_folder
        if not folder or isinstance(error, ChangedError) or any(wanted or ()):
            raise
        lacking = [file.path for file in files if not (folder / file.path).exists()]
        if not lacking or len(lacking) == len(files):
            raise
        result = action([file for file in files if file.path not in lacking])
        warn(
            f"{opened.asked} was pulled without {', '.join(lacking[:_MAX_NAMED])}, which cannot be "
            f"fetched now. Pull it again once it can. {error}"
        )
        return result


def layouts_of(opened: OpenedModel, files: Sequence[File], call: CallContext) -> dict[str, Layout]:
    """Some of those files by path, each cut into blocks as a load would cut it."""
    paths, layouts = {file.path for file in files}, dict[str, Layout]()
    if not opened.content.readers.offline:
        opened.own(files)
    for checkpoint in opened.checkpoints(call):
        shards = checkpoint.shards
        layouts |= shards.layouts([path for path in shards.paths if path in paths], call)
    rest = [file for file in files if file.path not in layouts]
    threads = SMALL_READS if any(_formats.has_header(file.path) for file in rest) else 1
    for layout in parallel(lambda file: layout_of(opened.content, file, call), rest, threads):
        layouts[layout.file.path] = layout
    return layouts


def layout_of(content: SnapshotContent, file: File, call: CallContext) -> Layout:
    """Any file's layout. One whose header does not parse is cut as a plain file."""
    try:
        return content.layout(file, call) if _formats.has_header(file.path) else Layout(file)
    except FormatError:
        return Layout(file)


def fill_whole(
    opened: OpenedModel, files: Sequence[File], call: CallContext, *, verify: bool = False
) -> None:
    """Have the store keep all of these files."""
    content = opened.content
    content.check_room(spans_of(files))
    content.check_disk(Want.whole(Layout(file)) for file in files)

    def attempt() -> None:
        layouts = {layout.file.key: layout for layout in layouts_of(opened, files, call).values()}
        content.fill([Want.whole(layout) for layout in layouts.values()], call, verify=verify)

    opened.restarting(attempt)


def fill_selection(
    opened: OpenedModel,
    selection: Selection,
    call: CallContext,
    *,
    verify: bool = False,
    ahead: bool = True,
) -> Picked:
    """Have the store keep a selection. If it is fetched `ahead`, no one has asked for it yet."""
    checkpoint, spare = opened.checkpoint(call), dict[str, Spans]()

    def attempt() -> Picked:
        picked = checkpoint.pick(selection, call)
        wants = wants_of(picked)
        spare.update(spans_by_key(wants))
        opened.content.fill(wants, call, verify=verify)
        return picked

    try:
        picked = checkpoint.restarting(attempt, call)
        _kept(opened, Use(picked.layers, call.progress), ahead=ahead)
    finally:
        opened.settle(spare)
    return picked


def preload(opened: OpenedModel, selection: Selection, call: CallContext) -> None:
    """Have the store keep a selection or, given none, all that `pull` would take."""
    if not selection.is_all:
        fill_selection(opened, selection, call)
        return

    def keep(files: list[File]) -> None:
        try:
            fill_whole(opened, files, call)
            _kept(opened, Use(None, call.progress), ahead=True)
        finally:
            opened.settle(spans_of(files))

    with_whole_files(opened, call, None if opened.is_local else FileFilter(), keep)


def _kept(opened: OpenedModel, use: Use, *, ahead: bool) -> None:
    if not opened.is_local:
        opened.used(use, ahead=ahead)
        opened.core.catalog.sync(opened.record, opened.asked)


def pull(
    opened: OpenedModel,
    call: CallContext,
    wanted: FileFilter | None = None,
    *,
    verify: bool = False,
    ahead: bool = False,
) -> Path:
    """The model's folder, with every file whole and checked. A later pull only adds to it."""
    if opened.is_local:  # the folder is the user's own, so nothing is left out of it
        files = whole_files(
            opened, call, FileFilter(all=True) if opened.choice.is_ambiguous else None
        )
        fill_whole(opened, files, call, verify=verify)
        folder, path = location(opened.source, replace(files[0], path=opened.choice.folder))
        return Path(folder.base, path)
    return with_whole_files(
        opened, call, wanted, lambda files: pull_files(opened, files, call, verify, ahead)
    )


def small_files(opened: OpenedModel, call: CallContext, wanted: FileFilter) -> list[File]:
    """Those of a pull's files that are not the model's weights, nor as large as weights.

    With no index among them, no program takes their folder for a model. A small part with weights
    of its own stays, such as the projection after a sentence encoder.
    """
    taken = [opened.content.files[path] for path in opened.sort_files(wanted, call).taken]
    shards = None if opened.choice.why_not else set(opened.checkpoint(call).shards.paths)

    def is_small(file: File) -> bool:
        is_own = _formats.is_weights(file.path) if shards is None else file.path in shards
        is_bound = _formats.is_index(file.path) or file.path.endswith(MANIFEST_SUFFIX)
        return file.size <= _LARGEST_SMALL and not (is_own or is_bound or indexed_name(file.path))

    return list(filter(is_small, taken))


def pull_small(
    opened: OpenedModel, call: CallContext, wanted: FileFilter, *, verify: bool = False
) -> Path:
    """The model's folder, with its `small_files`. A later pull adds the weights to it."""
    if opened.is_local:
        return Path(opened.source.base, opened.choice.folder)
    if not (files := small_files(opened, call, wanted)):
        raise NotFoundError(f"{opened.asked} has nothing but weights: no config, no tokenizer.")
    return pull_files(opened, files, call, verify, ahead=True)


def pull_files(
    opened: OpenedModel,
    files: Sequence[File],
    call: CallContext,
    verify: bool = False,
    ahead: bool = False,
) -> Path:
    """The model's folder, once it has these files."""
    folder, spare = opened.folder, spans_of(files)
    with opened.core.lease(spare), giving_out(opened):
        try:
            if opened.content.budget is not None and opened.content.keeps_files:
                copied = [file for file in files if folders.is_copied(file.path, file.size)]
                opened.content.check_room(spare, extra=sum(file.size for file in copied))
                opened.unlink_stale(file for file in files if file not in copied)
            fill_whole(opened, files, call, verify=verify)
            if not all((folder / file.path).exists() for file in files):
                pulled = replace(opened.record, pulled=tuple(file.path for file in files))
                opened.core.catalog.add(pulled, opened.asked, opened.snapshot)
            _kept(opened, Use(None, call.progress), ahead=ahead)
            opened.publish(files)
        finally:
            opened.settle(spare)
    return folder / opened.choice.folder
