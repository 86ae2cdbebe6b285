"""New files that are made of a model's bytes, written in one pass over its files."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from preheat import _formats
from preheat._cache import filling
from preheat._cache.core import CacheCore
from preheat._cache.files.destination import Destination
from preheat._cache.opened import OpenedModel
from preheat._errors import ChangedError, Error
from preheat._formats.names import join
from preheat._formats.ties import TIES_KEY, find_ties, tie_metadata
from preheat._manifest import MANIFEST_SUFFIX, File, TensorInfo
from preheat._origins import Source
from preheat._spans import Spans
from preheat._transfer import CallContext, Layout, SnapshotContent, Want

T = TypeVar("T")

_STEP = 32 << 20  # between looks at whether the call was cancelled


class Draft(NamedTuple):
    """A file to write: `head`, then these ranges of other files, end to end."""

    path: str
    head: bytes = b""
    ranges: Sequence[tuple[Layout, int, int]] = ()

    @property
    def size(self) -> int:
        return len(self.head) + sum(end - start for _, start, end in self.ranges)


class _Copy(NamedTuple):
    """A range of a source's file, and where in which new file it goes."""

    start: int
    end: int
    path: str
    to: int


def copying(
    core: CacheCore,
    source: Source,
    call: CallContext,
    action: Callable[[OpenedModel], T],
    *,
    vouched: bool = False,
) -> T:
    """A local file that changes is not copied again: its writer may be only half done."""
    return core.run(source, call, action, once=source.scheme == "local", vouched=vouched)


def name_in_folder(opened: OpenedModel, file: File) -> str:
    return file.path.removeprefix(join(opened.choice.folder, ""))


def originals(opened: OpenedModel, files: Sequence[File], call: CallContext) -> list[Draft]:
    layouts = filling.layouts_of(opened, files, call)
    return [Draft(name_in_folder(opened, f), ranges=[(layouts[f.path], 0, f.size)]) for f in files]


def companions(opened: OpenedModel, call: CallContext) -> list[Draft]:
    """The config, the tokenizer and all else that stays true when the weights are cut anew."""

    def is_kept(path: str) -> bool:
        is_bound = _formats.is_weights(path) or _formats.is_index(path)
        return not is_bound and not path.endswith(MANIFEST_SUFFIX)

    choice = opened.choice
    paths = dict.fromkeys(filter(None, (choice.config, *choice.extras)))
    return originals(opened, [opened.content.files[path] for path in paths if is_kept(path)], call)


def untied(
    tensors: Sequence[tuple[Layout, TensorInfo]],
) -> tuple[list[tuple[Layout, TensorInfo]], dict[str, str]]:
    """Those that one file holds of these, and for each other name the one that it is tied to."""
    ties = find_ties((it, (layout, it.offset, it.dtype, it.shape)) for layout, it in tensors)
    return [pair for pair in tensors if pair[1].name not in ties], ties


def safetensors(path: str, tensors: Sequence[tuple[Layout, TensorInfo]]) -> Draft:
    def place(pair: tuple[Layout, TensorInfo]) -> tuple[int, str, int, str]:
        """The widest elements go first, which leaves every tensor aligned."""
        layout, info = pair
        return -_formats.BITS.get(info.dtype, 0), layout.file.path, info.offset, info.name

    held, ties = untied(tensors)
    ordered = sorted(held, key=place)
    metadata = {"format": "pt"}  # older releases of transformers refuse a file without it
    for layout in dict.fromkeys(layout for layout, _ in ordered):
        if layout.header and _formats.names.suffix(layout.file.path) == ".safetensors":
            metadata |= {k: v for k, v in (layout.header.metadata or {}).items() if type(v) is str}
    metadata.pop(TIES_KEY, None)
    head = _formats.safetensors_header([info for _, info in ordered], metadata | tie_metadata(ties))
    return Draft(path, head, [(it, i.offset, i.offset + i.size) for it, i in ordered])


def write(
    content: SnapshotContent, drafts: Sequence[Draft], to: Destination, call: CallContext
) -> None:
    """Files that take no bytes from another, such as an index, are ready last."""
    copies: dict[Layout, list[_Copy]] = {}
    for draft in drafts:
        at = len(draft.head)
        for layout, start, end in draft.ranges:
            if start < end:
                copies.setdefault(layout, []).append(_Copy(start, end, draft.path, at))
                at += end - start
    wants = [Want(it, Spans((c.start, c.end) for c in found)) for it, found in copies.items()]
    queues = {layout: deque(sorted(found)) for layout, found in copies.items()}
    left = {draft.path: draft.size - len(draft.head) for draft in drafts}
    last = [path for path, size in left.items() if not size]
    made: list[str] = []
    with (
        to.writing(sum(draft.size for draft in drafts)),
        contextlib.closing(content.scan(wants, call)) as windows,
    ):
        with to.explained():
            for draft in drafts:
                to.staged(draft.path).write_bytes(draft.head)
        for window in windows:
            queue, reach = queues[window.layout], max(end for _, end in window.spans)
            due = []  # tied tensors are copied from the same bytes
            while queue and queue[0].start < reach:
                due.append(queue.popleft())
            for copy in due:
                start, end, path, at = copy
                if end > reach:
                    queue.appendleft(_Copy(reach, end, path, at + reach - start))
                    copy = copy._replace(end=reach)
                with (
                    at_rest(content, window.layout.file),
                    to.explained(),
                    to.staged(path).open("r+b", buffering=0) as file,
                ):
                    for low in range(start, copy.end, _STEP):
                        call.tick()
                        high = min(low + _STEP, copy.end)
                        window.data.copy_to(file.fileno(), at + low - start, low, high)
                left[path] -= copy.end - start
                if not left[path]:
                    made.append(path)
                while made and window.settled:
                    to.ready(made.pop())
        for path in (*made, *last):
            to.ready(path)


@contextlib.contextmanager
def at_rest(content: SnapshotContent, file: File) -> Iterator[None]:
    """A remote file's requests are pinned, but a local one gives whatever is written to it."""
    try:
        yield
    finally:  # a read that fails may have met a file that was cut short
        if content.local is not None:
            try:
                content.state(file)  # which compares it with the snapshot
            except Error as error:
                raise ChangedError(
                    f"{content.local(file)} was changed or removed while it was being copied. "
                    "Try again once it is at rest."
                ) from error
