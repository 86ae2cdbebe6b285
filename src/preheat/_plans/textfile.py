"""Files that people type and editors save: plans and traces."""

import json
import os
import re

from preheat._errors import FormatError, NotFoundError, UsageError
from preheat._formats.sniff import impostor
from preheat._units import format_size

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_text(path: str | os.PathLike[str], what: str, limit: int, *, errors: str) -> str:
    """A file in UTF-8, -16 or -32, with plain spaces and line ends. `errors` is as for `open`."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size or limit, limit) + 1)  # 0: a pipe
    except FileNotFoundError:
        raise NotFoundError(f"The {what} {name} does not exist. Check the path.") from None
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {name}: {error.strerror}.") from None
    if len(data) > limit:
        raise FormatError(f"{name} is too large for a {what}. The limit is {format_size(limit)}.")
    if data.startswith(_WORKBOOKS):
        raise FormatError(f"{name} is a workbook or an archive, not a {what}. Save it as text.")
    text = re.sub("[\ufeff\u200b]", "", data.decode(json.detect_encoding(data), errors))
    if not (text := text.rstrip("\0\x1a \t\r\n")):
        raise FormatError(f"The {what} {name} is empty.")
    if wrong := impostor(name, data, len(data), f"a {what}"):
        raise wrong
    if "\0" in text:
        raise FormatError(f"{name} is not text, so it is not a {what}. Save it as UTF-8.")
    return re.sub("[\u00a0\u202f\u2009]", " ", re.sub("\r\n?", "\n", text)) + "\n"
