"""Results go to stdout, all else to stderr. A name never steers the terminal."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Sequence

import msgspec

from preheat._units import printable


def say(text: object = "") -> None:
    print(printable(str(text), lines=True))


def say_path(path: object) -> None:
    """A script gets the very bytes of the name, whatever spaces and letters it has."""
    text = str(path)
    if not (sys.stdout.isatty() or re.search(r"[\x00-\x1f\x7f-\x9f]", text)):
        with contextlib.suppress(UnicodeEncodeError):  # a bucket's key, which this locale lacks
            sys.stdout.flush()
            sys.stdout.buffer.write(os.fsencode(text) + b"\n")
            return
    print(printable(text))


def tell(text: object) -> None:
    print(printable(str(text), lines=True), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    import json

    print(json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=2))


def say_table(heads: Sequence[str], rows: Iterable[Sequence[object]], *, right: str = "") -> None:
    """Aligned columns. `right` names those that hold numbers, with spaces between."""
    table = [list(heads), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligns = [str.rjust if head in right.split() else str.ljust for head in heads]
    for row in table:
        cells = zip(aligns, row, widths, strict=True)
        print("  ".join(align(cell, width) for align, cell, width in cells).rstrip())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
