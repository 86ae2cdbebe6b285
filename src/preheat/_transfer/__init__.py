"""The one transfer engine: scheduling, retries and checks."""

from preheat._transfer.display import ProgressOption, new_work, watched
from preheat._transfer.fetch import Fetch, Want
from preheat._transfer.headers import cached_layout, read_layout
from preheat._transfer.job import Job
from preheat._transfer.layout import Layout
from preheat._transfer.reads import (
    is_cached,
    judge_again,
    read_file,
    read_hashes,
    read_known,
    restarting,
)
from preheat._transfer.retry import retrying
from preheat._transfer.supply import Room, Supply, open_files
from preheat._transfer.work import Priority, Progress, Work

__all__ = [
    "Fetch",
    "Job",
    "Layout",
    "Priority",
    "Progress",
    "ProgressOption",
    "Room",
    "Supply",
    "Want",
    "Work",
    "cached_layout",
    "is_cached",
    "judge_again",
    "new_work",
    "open_files",
    "read_file",
    "read_hashes",
    "read_known",
    "read_layout",
    "restarting",
    "retrying",
    "watched",
]
