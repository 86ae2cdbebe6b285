"""The one transfer engine. Its callers get at bytes through `SnapshotContent`, and nothing else."""

from preheat._store import Lag, abandon_writes, unwritten_bytes
from preheat._transfer.call import CallContext, Job, Priority, Progress
from preheat._transfer.content import SMALL_READS, SnapshotContent
from preheat._transfer.digests import Digests
from preheat._transfer.display import ProgressOption, new_call, watched
from preheat._transfer.fetch import Fetch, Keep
from preheat._transfer.filehash import FileHashes, Hasher, OriginHashes
from preheat._transfer.governor import MOST_CONNECTIONS
from preheat._transfer.layout import Layout, Want, batches, most_open_files, spans_by_key, spans_of
from preheat._transfer.open_files import FileBytes, FileState
from preheat._transfer.retry import LONGEST_DELAY, MISMATCHES, OUTAGE, retrying
from preheat._transfer.scan import Window
from preheat._transfer.shared_file import PieceFetch, SharedFile

__all__ = [
    "LONGEST_DELAY",
    "MISMATCHES",
    "MOST_CONNECTIONS",
    "OUTAGE",
    "SMALL_READS",
    "CallContext",
    "Digests",
    "Fetch",
    "FileBytes",
    "FileHashes",
    "FileState",
    "Hasher",
    "Job",
    "Keep",
    "Lag",
    "Layout",
    "OriginHashes",
    "PieceFetch",
    "Priority",
    "Progress",
    "ProgressOption",
    "SharedFile",
    "SnapshotContent",
    "Want",
    "Window",
    "abandon_writes",
    "batches",
    "most_open_files",
    "new_call",
    "retrying",
    "spans_by_key",
    "spans_of",
    "unwritten_bytes",
    "watched",
]
