"""Digests that are known before their blocks are fetched, and how far to believe them."""

from preheat._errors import IntegrityError, warn
from preheat._manifest import Block, File, Manifest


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
        """There is a sign that they may not be the origin's, such as a file that is newer."""
        self.blocks = {block.offset: block for block in manifest.blocks}

    def get(self, offset: int, size: int) -> Block | None:
        block = self.blocks.get(offset)
        return block if block is not None and block.size == size else None

    def overrule(self, file: File, got: Block) -> None:
        """The origin keeps giving other bytes for a block: raise, or set the digests aside."""
        if (want := self.blocks.get(got.offset)) is not None:
            raise IntegrityError(
                f"{mismatch(file, self.name, got, want)}\n"
                "The file is damaged at its origin or on the way."
            )


def mismatch(file: File, name: str, got: Block, want: Block) -> str:
    return (
        f"{file.path} does not match {name}: bytes {got.offset} to {got.offset + got.size} have "
        f"the BLAKE3 hash {got.digest.hex()[:16]}…, not {want.digest.hex()[:16]}…, each time they "
        "are read."
    )


def set_aside(name: str, file: File, why: str, command: str = "`preheat hash`") -> None:
    warn(
        f"{name} is left over from an older {file.path} ({why}), and is not used. "
        f"Run {command} on the file again."
    )


def binding(file: File, manifest: Manifest) -> tuple[bool | None, str]:
    """Whether a manifest is of this very file, or None if it does not say; and by what."""
    if manifest.size != file.size:
        return False, "size"
    if manifest.sha256 and file.checksum.startswith("sha256:"):
        return file.checksum == f"sha256:{manifest.sha256}", "SHA-256"
    if manifest.etag and file.etag:
        return manifest.etag.strip('"') == file.etag.strip('"'), "ETag"
    return None, ""
