"""Digests that are known before their blocks are fetched, and how far to believe them."""

from preheat._errors import IntegrityError, warn
from preheat._manifest import Block, File, Manifest
from preheat._transfer.layout import Layout
from preheat._transfer.work import Work


class Known:
    """One file's digests, from a manifest."""

    may_be_left_over = False
    """Nothing shows that they are of this version of the file."""
    failure = ""
    """How the file fails them as a whole, before any block is compared."""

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

    def overrule(self, layout: Layout, got: Block | None, work: Work) -> None:
        """The origin keeps giving a block that fails them, or there is a `failure`.

        Raise, or set the digests aside.
        """
        if got is not None and got.offset in self.blocks:
            raise self.refusal(layout.file, got)

    def refusal(self, file: File, got: Block | None) -> IntegrityError:
        return IntegrityError(
            f"{self._problem(file, got)}\nThe file is damaged at its origin or on the way."
        )

    def _problem(self, file: File, got: Block | None) -> str:
        how = self.failure
        if got is not None and (want := self.blocks.get(got.offset)):
            how = (
                f"bytes {got.offset} to {got.offset + got.size} have the BLAKE3 hash "
                f"{got.digest.hex()[:16]}…, not {want.digest.hex()[:16]}…, each time they are read"
            )
        return f"{file.path} does not match {self.name}: {how}."


def set_aside(name: str, file: File, why: str) -> None:
    warn(
        f"{name} is left over from an older {file.path} ({why}), and is not used. "
        "Run `preheat hash` on the file again."
    )
