"""A bucket's listing, without the markers of folders, and not cut short by an error page."""

import itertools
import os
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

from preheat._errors import Error
from preheat._origins.listing import check_count, folders_of

Rows = dict[str, Mapping[str, Any]]
"""obstore's rows, by their paths inside the folder."""

# The keys in a full page of S3's or GCS's.
PAGE_SIZE = 1000


def read_rows(
    obstore: Any, client: Any, folder: str, base: str, *, recursive: bool
) -> tuple[Rows, int]:
    """One pass over the pages: the rows, and how many keys they came from."""
    prefix = f"{folder}/" if folder else ""
    found: Rows = {}
    count = 0
    if recursive:
        pages = obstore.list(client, folder or None, chunk_size=PAGE_SIZE)
    else:
        pages = [obstore.list_with_delimiter(client, folder or None)["objects"]]
    for count, row in enumerate(itertools.chain.from_iterable(pages), 1):
        check_count(count, base)
        if row["path"].startswith(prefix) and row["path"] != prefix:
            path = row["path"].removeprefix(prefix)
            if row["size"] or path not in found:  # A file wins over a folder's marker.
                found[path] = row
    return found, count


def files_among(
    read: Callable[[], tuple[Rows, int]], exists: Callable[[str], bool], error_page: Error
) -> Rows:
    """The rows that are files. `read` makes one pass."""
    found, count = read()
    # obstore reads a web page as an empty last page. What always sends one has a file of any name,
    # and what sent one by chance left a listing that ends where a page does.
    if not found and exists(os.urandom(16).hex()):
        raise error_page
    if count % PAGE_SIZE == 0 and (again := read())[1] > count:
        found = again[0]
    folders = folders_of(found)

    def is_marker(path: str) -> bool:
        # obstore drops the slash that ends a marker's key, so only asking tells the marker of an
        # empty folder from an empty file.
        if path in folders or path.endswith("_$folder$"):
            return True
        return "." not in posixpath.basename(path) and not exists(path)

    return {path: row for path, row in found.items() if row["size"] or not is_marker(path)}
