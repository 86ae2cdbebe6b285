"""Every error that Preheat raises.

    Error
    ├── UsageError         a source, selection, size or setting that cannot be understood
    ├── NotFoundError      no such repo, revision, file, tensor or cached model
    ├── AccessError        the origin wants credentials, or refuses these
    ├── OriginError        the origin cannot be reached, or its replies cannot be used
    │   └── ChangedError   a file was replaced after its snapshot was taken
    ├── FormatError        a file is not what its name says, is damaged, or is past a limit
    ├── IntegrityError     bytes do not match their hash
    ├── StoreError         the cache cannot be read or written
    │   └── NoSpaceError   the disk or the budget is too small
    ├── FrameworkError     a framework, device or dtype is not available
    └── CancelledError     the job was cancelled

A message names the file, the likely cause and what to do. It never holds a credential.
"""

import warnings


class Error(Exception):
    """The base of every error that Preheat raises."""


class UsageError(Error, ValueError):
    """A source, selection, size or setting cannot be understood."""


class SliceError(UsageError, IndexError):
    """An index does not fit its tensor. Private: it lets Python's `for` end on a slice."""


class NotFoundError(Error):
    """There is no such repo, revision, file, tensor or cached model."""


class NoSuchPathError(NotFoundError, FileNotFoundError):
    """A local source does not exist. Private: callers of safetensors catch `FileNotFoundError`."""


class NoSuchRepoError(NotFoundError):
    """The hub has no such repo, or hides it from this login. Private."""


class NoSuchRevisionError(NotFoundError):
    """A repo has no such branch, tag or commit. Private."""


class ServerOwnedError(UsageError):
    """`hf://` was given for a model that a server owns. Private: no fall-back may follow it."""


class AccessError(Error):
    """The origin wants credentials, or refuses the ones it was given."""


class GatedError(AccessError):
    """A repo's files are for accounts that have asked for them. Private."""


class OriginError(Error):
    """The origin cannot be reached, or its replies cannot be used."""


class ChangedError(OriginError):
    """A file was replaced at the origin after its snapshot was taken."""


class FormatError(Error):
    """A file is not what its name says, is damaged, or is past a stated limit."""


class PartlyReplacedError(FormatError):
    """Only some of a model's shards were replaced. Private: no fall-back may follow it."""


class IntegrityError(Error):
    """Bytes do not match their hash."""


class StoreError(Error):
    """The cache cannot be read or written."""


class NoSpaceError(StoreError):
    """The disk or the budget is too small."""


class FrameworkError(Error):
    """A framework, a device or a dtype is not available."""


class CancelledError(Error):
    """The job was cancelled. What it had fetched stays cached."""


class PreheatWarning(UserWarning):
    """Something went wrong, and Preheat found a way around it."""


class TransientError(OriginError):
    """One request failed in a way that asking again may cure. Private: the engine retries it."""

    def __init__(self, message: str, *, retry_after: float | None = None, status: int = 0) -> None:
        super().__init__(message)
        self.is_throttling = status in (429, 503)
        self.retry_after = retry_after


class NotCachedError(OriginError):
    """Something is needed that the store lacks, and the origin may not be asked. Private."""


class DiscardedError(IntegrityError):
    """A file's generation was discarded, and all learnt from it is void. Private: calls restart."""

    def __init__(self, message: str, *, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def warn(message: str) -> None:
    warnings.warn(message, PreheatWarning, stacklevel=2)
