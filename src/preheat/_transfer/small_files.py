"""Files that are read whole and parsed: indexes, configs and manifests."""

from collections.abc import Callable
from typing import TypeVar

from preheat._errors import FormatError
from preheat._manifest import MAX_HEADER_SIZE, File
from preheat._transfer.admission import Admission
from preheat._transfer.call import CallContext
from preheat._transfer.fetch import Fetch
from preheat._transfer.layout import Layout, Want, spans_of
from preheat._transfer.open_files import OpenFiles
from preheat._transfer.readers import Readers
from preheat._transfer.wanted_file import WantedFile
from preheat._units import format_size

T = TypeVar("T")


def parse_small_file(
    file: File,
    parser: Callable[[str, bytes], T],
    readers: Readers,
    open_files: OpenFiles,
    admission: Admission,
    call: CallContext,
) -> T:
    """One that does not parse, and that no hash vouches for, is dropped and fetched once more."""
    if file.size > MAX_HEADER_SIZE:
        raise FormatError(
            f"{file.path} is {format_size(file.size)}; the limit for an index, a config or a "
            f"manifest is {format_size(MAX_HEADER_SIZE)}."
        )
    want, is_last_try = Want.whole(Layout(file)), False
    while True:
        wanted = WantedFile(want, None, open_files)
        with Fetch([wanted], readers, open_files, call.aside()) as fetch:
            # The budget is settled after the call.
            fetch.start(admission, spans_of([file]), verify=True, budgeted=False)
            fetch.wait()
            try:
                return parser(file.path, wanted.mirror.read(0, file.size) or b"")
            except FormatError:
                if open_files.local or readers.offline or fetch[want.layout].level():
                    raise
                wanted.mirror.discard()  # it may have been damaged on the way
                if is_last_try:
                    raise
        is_last_try = True
