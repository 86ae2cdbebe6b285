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
from preheat._manifest import (
    BLOCK_SIZE,
    MANIFEST_SUFFIX,
    MANIFEST_VERSION,
    MAX_HEADER_SIZE,
    Block,
    File,
    Level,
    Manifest,
)
from preheat._spans import Spans
from preheat._store import Holding
from preheat._transfer import retry
from preheat._transfer.audit import overruled
from preheat._transfer.checks import FileHashes
from preheat._transfer.fetch import Fetch, Want
from preheat._transfer.hashes import Known, set_aside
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
    """Only the origin's own hash shows that a manifest is another file's: a copy has a new ETag."""
    is_same_size = manifest.size == file.size
    if manifest.sha256 and file.checksum.startswith("sha256:"):
        if is_same_size and file.checksum == f"sha256:{manifest.sha256}":
            return Known(beside.path, manifest, bound=True)
        set_aside(beside.path, file, f"it records another {'SHA-256' if is_same_size else 'size'}")
        return None
    if is_same_size and manifest.etag and manifest.etag.strip('"') == file.etag.strip('"'):
        return Known(beside.path, manifest, bound=True)
    failure = f"it has {file.size:,} bytes, not {manifest.size:,}"
    return Unbound(supply, file, manifest, beside, "" if is_same_size else failure)


def judge_again(supply: Supply, layout: Layout, holding: Holding, work: Work) -> list[Block]:
    """Hold what was taken at first use against the best that is known now. Returns what fails.

    What is proved wrong is denounced, so that no later load takes it.
    """
    file, ledger = layout.file, holding.ledger
    if holding.complete:
        supply.ask_checksums([layout], work)
    if holding.complete and layout.checksums:
        hashes = FileHashes(file, layout.checksums)
        for at in range(0, file.size, BLOCK_SIZE):
            work.tick()
            hashes.update(memoryview(holding.read(at, min(at + BLOCK_SIZE, file.size)) or b""))
        if hashes.mismatch():
            holding.denounce(wrong := ledger.blocks())
            return wrong
        holding.vouch(ledger.present, Level.FILE)
    elif known := read_hashes(supply, layout, ledger.present, work):
        wrong = ledger.blocks() if known.failure else overruled(holding, known, ledger.present)
        if wrong and not known.may_be_left_over:
            holding.denounce(wrong)
        return wrong
    return []


def read_hashes(supply: Supply, layout: Layout, spans: Spans, work: Work) -> Known | None:
    """The best digests to check `spans` against. None are looked for once those are confirmed."""
    file, header = layout.file, layout.header
    embeds = header is not None and (header.embedded is not None or header.stale_hashes)
    if not embeds and file.path + MANIFEST_SUFFIX not in supply.files and supply.relay is None:
        return supply.known.get(file.path)
    holding = supply.take(file)
    try:
        lacks = bool(spans - holding.ledger.present) if holding else True
        unproven = holding is not None and bool(holding.ledger.unproven(spans))
    finally:
        supply.give(holding)
    if not (lacks or unproven):
        return supply.known.get(file.path)
    known = _read_beside(supply, file, work)
    if known is None and header is not None and embeds:
        manifest = header.embedded or Manifest(MANIFEST_VERSION, file.size, header.size, [])
        failure = "" if header.embedded else "it was made for other tensors"
        known = supply.known[file.path] = Unbound(supply, file, manifest, None, failure)
    if known is not None and (known.blocks or known.failure):
        return known
    return (supply.proved(file) if unproven else None) or (supply.learnt(file) if lacks else None)
