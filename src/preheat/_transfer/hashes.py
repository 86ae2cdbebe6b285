"""Digests that are known before their blocks are fetched, and how far to believe them."""

from preheat._errors import IntegrityError, warn
from preheat._manifest import Block, File, Manifest

_AGAIN = "Run `preheat hash` on the file again, or delete the manifest."


class Known:
    """One file's digests, from a manifest."""

    def __init__(
        self, name: str, manifest: Manifest, *, bound: bool, doubtful: bool = False
    ) -> None:
        self.name = name
        self.manifest = manifest
        self.bound = bound
        """They are of this very file, so a block with such a digest needs no fetching."""
        self.doubtful = doubtful
        """They may be of an older file, so an origin that keeps disagreeing is believed."""
        self.blocks = {block.offset: block for block in manifest.blocks}

    def get(self, offset: int, size: int) -> Block | None:
        block = self.blocks.get(offset)
        return block if block is not None and block.size == size else None

    def overrule(self, file: File, got: Block) -> None:
        """The origin keeps giving other bytes for a block: set the digests aside, or raise."""
        want = self.blocks.get(got.offset)
        if want is None:
            return
        if not self.doubtful:
            raise IntegrityError(
                f"{file.path} does not match {self.name}: bytes {got.offset} to "
                f"{got.offset + got.size} have the BLAKE3 hash {got.digest.hex()[:16]}…, not "
                f"{want.digest.hex()[:16]}…, each time they are read.\n"
                "The file is damaged at its origin or on the way"
                + ("." if self.bound else ", or it was replaced without running `preheat hash`.")
            )
        self.blocks = {}
        _set_aside(self.name, file, "its hashes differ, and the file is newer")


def _set_aside(name: str, file: File, why: str) -> None:
    warn(f"{name} is left over from an older {file.path} ({why}), and is not used. {_AGAIN}")


def judge(file: File, beside: File, manifest: Manifest, *, trust_unbound: bool) -> Known | None:
    """What the manifest that lies beside a file is worth. None, with a warning, if it is stale."""
    if manifest.size != file.size:
        same, evidence = False, "size"
    elif manifest.sha256 and file.checksum.startswith("sha256:"):
        same, evidence = file.checksum == f"sha256:{manifest.sha256}", "SHA-256"
    elif manifest.etag and file.etag:
        same, evidence = manifest.etag.strip('"') == file.etag.strip('"'), "ETag"
    else:
        newer = file.modified > beside.modified > 0
        return Known(beside.path, manifest, bound=trust_unbound and not newer, doubtful=newer)
    if not same:
        _set_aside(beside.path, file, f"it records another {evidence}")
        return None
    return Known(beside.path, manifest, bound=True)
