"""Finds the best digests of a file: in a manifest beside it, in its header, or on a peer."""

from collections.abc import Callable, Iterable, Mapping

from preheat._errors import FormatError, NotCachedError, warn
from preheat._manifest import MANIFEST_SUFFIX, MANIFEST_VERSION, File, Manifest
from preheat._transfer.call import CallContext
from preheat._transfer.digests import Digests, UnboundDigests, warn_left_over
from preheat._transfer.layout import Want
from preheat._transfer.open_files import OpenFiles
from preheat._transfer.readers import Readers


class ManifestFinder:
    """Looks for each file's manifest once."""

    def __init__(
        self,
        files: Mapping[str, File],
        readers: Readers,
        open_files: OpenFiles,
        read: Callable[[File, CallContext], Manifest],
        *,
        trust_unbound: bool,
    ) -> None:
        self._files, self._readers, self._open, self._read = files, readers, open_files, read
        self._trust = trust_unbound and open_files.local is None
        self.found: dict[str, Digests | None] = {}
        """By file path."""

    def may_ask(self, files: Iterable[File]) -> bool:
        """Whether looking for these files' digests may cost requests."""
        return self._readers.peers is not None or any(
            file.path not in self.found and file.path + MANIFEST_SUFFIX in self._files
            for file in files
        )

    def of_file(self, file: File, call: CallContext) -> Digests | None:
        """From the manifest beside it, or else as a peer has learnt them."""
        peers = self._readers.peers_for(file)
        return self._beside(file, call) or (peers.known(file) if peers else None)

    def of_want(self, want: Want, call: CallContext) -> Digests | None:
        """The best to check these bytes against. None are looked for once they are confirmed."""
        file, header = want.layout.file, want.layout.header
        peers = self._readers.peers_for(file)
        embeds = header is not None and (header.embedded is not None or header.stale_hashes)
        if not embeds and file.path + MANIFEST_SUFFIX not in self._files and peers is None:
            return self.found.get(file.path)
        state = self._open.state(file)
        lacks, unproven = want.spans - state.present, state.unproven(want.spans)
        if not (lacks or unproven):
            return self.found.get(file.path)
        digests = self._beside(file, call)
        if digests is None and header is not None and embeds:
            manifest = header.embedded or Manifest(MANIFEST_VERSION, file.size, header.size, [])
            failure = "" if header.embedded else "it was made for other tensors"
            digests = self.found[file.path] = self._unbound(file, manifest, None, failure)
        if peers is None or (digests is not None and (digests.blocks or digests.failure)):
            return digests
        return (peers.proved(file) if unproven else None) or (peers.known(file) if lacks else None)

    def _beside(self, file: File, call: CallContext) -> Digests | None:
        beside = self._files.get(file.path + MANIFEST_SUFFIX)
        if beside is not None and file.path not in self.found:
            digests = None
            try:
                digests = self._bind(file, beside, self._read(beside, call))
            except FormatError as error:
                warn(f"{error}\n{file.path} is loaded without it.")
            except NotCachedError:
                pass
            self.found.setdefault(file.path, digests)
        return self.found.get(file.path)

    def _bind(self, file: File, beside: File, manifest: Manifest) -> Digests | None:
        """Only the origin's hash shows that a manifest is another file's: a copy has a new ETag."""
        is_same_size = manifest.size == file.size
        if manifest.sha256 and file.checksum.startswith("sha256:"):
            if is_same_size and file.checksum == f"sha256:{manifest.sha256}":
                return Digests(beside.path, manifest, bound=True)
            what = "SHA-256" if is_same_size else "size"
            warn_left_over(beside.path, file, f"it records another {what}")
            return None
        if is_same_size and manifest.etag and manifest.etag.strip('"') == file.etag.strip('"'):
            return Digests(beside.path, manifest, bound=True)
        failure = f"it has {file.size:,} bytes, not {manifest.size:,}"
        return self._unbound(file, manifest, beside, "" if is_same_size else failure)

    def _unbound(
        self, file: File, manifest: Manifest, beside: File | None, failure: str
    ) -> Digests:
        is_local, readers = self._open.local is not None, self._readers
        return UnboundDigests(
            file,
            manifest,
            beside,
            failure=failure,
            trust=self._trust,
            store=None if is_local else self._open.store,
            read=None if is_local or readers.offline else readers.from_origin,
        )
