"""The revision of files whose origin has no commits, and which files a pin still stands for.

A revision's first half is of the model's files, and its second of all. So any change makes a new
revision, but a pin outlives a change to what no model reads.
"""

import itertools
import re
from collections.abc import Iterator

from preheat._formats import names
from preheat._manifest import MANIFEST_SUFFIX, File, fingerprint

_HALF = 16
# In doubt a file is the model's: JSON, YAML, code, an optimizer's state, and any other text.
_UNREAD_BY_MODELS = re.compile(
    r".*\.(md|rst|log|out|err|html|pdf|png|jpe?g|gif|svg|ipynb|tmp|partial|lock|bak)|\..*|_success"
    r"|(readme|licen[cs]e|notice|notes?|changelog|todo|logs?)([-_][\w-]*)?(\.txt)?"
    r"|events\.out\.tfevents\..*|run-\w+\.wandb"
    r"|(trainer_state|(all|eval|train)_results|results?|metrics)\.(jsonl?|csv|txt)",
    re.IGNORECASE | re.DOTALL,
)
_TRIED_A_SECOND = 256  # sets of files that were written in the same second
_MOST_HASHED = 1_000_000  # names, in a search: about a second


def _belongs_to_model(file: File) -> bool:
    path = file.path
    is_unread = path.endswith(MANIFEST_SUFFIX) or _UNREAD_BY_MODELS.fullmatch(names.name_of(path))
    return names.is_weights(path) or not is_unread


def revision_of(files: tuple[File, ...]) -> str:
    own = tuple(filter(_belongs_to_model, files)) or files
    return fingerprint(own)[:_HALF] + fingerprint(files)[_HALF:]


def stands_for(revision: str, files: tuple[File, ...]) -> bool:
    """Whether a pin names these files: by its first half, or as `push`'s plain fingerprint."""
    return revision == fingerprint(files) or revision[:_HALF] == revision_of(files)[:_HALF]


def pinned_files(revision: str, files: tuple[File, ...]) -> tuple[File, ...] | None:
    """Those that a pin stands for: all, or all but some that have been added since."""
    tried = itertools.islice(_earlier_listings(files), max(_MOST_HASHED // (3 * len(files) + 1), 2))
    return next((some for some in tried if some and stands_for(revision, some)), None)


def _earlier_listings(files: tuple[File, ...]) -> Iterator[tuple[File, ...]]:
    """What the listing may once have been, the latest first. Times are only to the second."""
    for time in sorted({int(file.modified) for file in files}, reverse=True):
        older = [file for file in files if int(file.modified) <= time]
        last = [file.path for file in older if int(file.modified) == time]
        counts = range(len(last))
        added = itertools.chain.from_iterable(itertools.combinations(last, n) for n in counts)
        for paths in itertools.islice(added, _TRIED_A_SECOND):
            yield (some := tuple(file for file in older if file.path not in paths))
            bare = tuple(it for it in some if not it.path.endswith(MANIFEST_SUFFIX))
            if len(bare) < len(some):
                yield bare
