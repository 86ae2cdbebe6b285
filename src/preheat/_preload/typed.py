"""What plans and traces have in common: people type them, and editors save them."""

import os
import re

from preheat._errors import FormatError, NotFoundError, UsageError
from preheat._formats.jsonfile import decode_text
from preheat._formats.sniff import impostor
from preheat._units import format_size, shown

_PART = re.compile(r"\+?((?:[0-9]{1,9}[.,]?[0-9]{0,30}|[.,][0-9]{1,30})(?:e-?[0-9]{1,2})?)\s*(%?)")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_text(path: str | os.PathLike[str], what: str, limit: int) -> str:
    """The text of a file in any usual encoding, with plain spaces and line ends."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            is_large = size > limit
            data = b"" if is_large else file.read(-1 if size else limit + 1)
    except FileNotFoundError:
        raise NotFoundError(f"The {what} {name} does not exist. Check the path.") from None
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {name}: {error.strerror}.") from None
    if is_large or len(data) > limit:
        raise FormatError(f"{name} is too large for a {what}. The limit is {format_size(limit)}.")
    if data.startswith(_WORKBOOKS):
        raise FormatError(f"{name} is a workbook or an archive, not a {what}. Save it as text.")
    text = decode_text(data).replace("\ufeff", "").replace("\u200b", "")
    if not text.strip():
        raise FormatError(f"The {what} {name} is empty.")
    if wrong := impostor(name, data, len(data), f"a {what}"):
        raise wrong
    if "\0" in text:
        raise FormatError(f"{name} is not text, so it is not a {what}. Save it as UTF-8.")
    return re.sub("[\u00a0\u202f\u2009]", " ", text)


def parse_part(text: str, *, what: str) -> float:
    """A part of a whole, from `0.6`, `0,6` or `60%`."""
    match = _PART.fullmatch(text.strip().lower())
    if not match:
        raise UsageError(f"Cannot read {what} {shown(text)}. Write it as 0.6 or 60%.")
    part = float(match[1].replace(",", ".")) / (100 if match[2] else 1)
    if part > 1:
        advice = "" if match[2] or part > 100 else f" Write {match[1]}% for a percentage."
        raise UsageError(f"The {what} {shown(text)} is more than the whole, 1 or 100%.{advice}")
    return part
