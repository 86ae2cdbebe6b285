"""The small reads that come before a transfer: configs, indexes and manifests."""

from collections.abc import Callable
from typing import TypeVar

from preheat import _formats
from preheat._errors import (
    DiscardedError,
    FormatError,
    NotCachedError,
    warn,
)
from preheat._manifest import MANIFEST_SUFFIX, MAX_HEADER_SIZE, File, Manifest
from preheat._spans import Spans
from preheat._transfer import retry
from preheat._transfer.fetch import Fetch, Want
from preheat._transfer.hashes import Known, binding, set_aside
from preheat._transfer.layout import Layout
from preheat._transfer.staleness import Unbound
from preheat._transfer.supply import Supply
from preheat._transfer.work import Work
from preheat._units import format_size

T = TypeVar("T")


def restarting(
    supply: Supply, action: Callable[[], T], forget: Callable[[DiscardedError], object]
) -> T:
    """Run `action`, and again when a file's generation is discarded under it."""
    discards: dict[str, int] = {}
    while True:
        try:
            return action()
        except DiscardedError as error:
            supply.distrust(error.key)
            forget(error)
            discards[error.key] = discards.get(error.key, 0) + 1
            if discards[error.key] >= retry.MISMATCHES or supply.offline:
                raise


def is_cached(supply: Supply, file: File, spans: Spans | None = None) -> bool:
    """Whether these spans, or the whole file, are present."""
    holding = supply.take(file)
    try:
        present = holding.ledger.present if holding else Spans()
        return not (Spans.first(file.size) if spans is None else spans) - present
    finally:
        supply.give(holding)


def read_file(supply: Supply, file: File, work: Work, parse: Callable[[str, bytes], T]) -> T:
    """A small file, whole and parsed. One that does not parse is not kept."""
    if file.size > MAX_HEADER_SIZE:
        raise FormatError(
            f"{file.path} is {format_size(file.size)}; the limit for an index, a config or a "
            f"manifest is {format_size(MAX_HEADER_SIZE)}."
        )
    layout = Layout(file)

    def read(last: bool) -> T:
        wants = [Want(layout, Spans.first(file.size))]
        with Fetch(supply, wants, work.aside(), verify=True, budgeted=False) as fetch:
            fetch.wait()
            mirror = fetch.mirror(layout)
            try:
                return parse(file.path, mirror.read(0, file.size) or b"")
            except FormatError:
                if supply.local or supply.offline or mirror.ledger.level(0, file.size):
                    raise
                mirror.discard()  # no hash vouches for it, so it may have been damaged on the way
                if last:
                    raise
        return read(True)

    return restarting(supply, lambda: read(False), lambda error: None)


def read_known(supply: Supply, file: File, work: Work) -> Known | None:
    """A file's digests: from the manifest beside it, or else as a server has learnt them."""
    return _read_beside(supply, file, work) or supply.learnt(file)


def _read_beside(supply: Supply, file: File, work: Work) -> Known | None:
    """The digests of the manifest that lies beside a file, if it has one that is of use."""
    beside = supply.files.get(file.path + MANIFEST_SUFFIX)
    if beside is not None and file.path not in supply.known:
        known = None
        try:
            manifest = read_file(supply, beside, work, _formats.parse_manifest)
            known = _judge(supply, file, beside, manifest)
        except FormatError as error:
            warn(f"{error}\n{file.path} is loaded without it.")
        except NotCachedError:
            pass
        supply.known.setdefault(file.path, known)
    return supply.known.get(file.path)


def _judge(supply: Supply, file: File, beside: File, manifest: Manifest) -> Known | None:
    same, evidence = binding(file, manifest)
    if same is None:
        return Unbound(supply, file, manifest, beside)
    if same:
        return Known(beside.path, manifest, bound=True)
    set_aside(beside.path, file, f"it records another {evidence}")
    return None


def read_hashes(supply: Supply, layout: Layout, spans: Spans, work: Work) -> Known | None:
    """The digests to check `spans` against. No server is asked about bytes that are here."""
    known = _read_published(supply, layout, spans, work)
    if known is None and supply.relay is not None and not is_cached(supply, layout.file, spans):
        return supply.learnt(layout.file)
    return known


def _read_published(supply: Supply, layout: Layout, spans: Spans, work: Work) -> Known | None:
    """None are looked for once `spans` are confirmed."""
    file, header = layout.file, layout.header
    embeds = header is not None and (header.embedded is not None or header.stale_hashes)
    if not embeds and file.path + MANIFEST_SUFFIX not in supply.files:
        return supply.known.get(file.path)
    holding = supply.take(file)
    try:
        if holding and not spans - holding.ledger.present and not holding.ledger.unproven(spans):
            return supply.known.get(file.path)
    finally:
        supply.give(holding)
    known = _read_beside(supply, file, work)
    if known is None and header is not None:
        if header.embedded is not None:
            known = supply.known[file.path] = Unbound(supply, file, header.embedded, None)
        elif header.stale_hashes:
            supply.warn_once(
                file.path,
                f"The hashes in the header of {file.path} are left over from other tensors, and "
                "are not used. Run `preheat hash --embed` on it again.",
            )
    return known
