"""Results go to stdout, all else to stderr. A name never steers the terminal."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Sequence

import msgspec

from preheat._errors import Error
from preheat._system.threads import spawn
from preheat._units import format_age, format_ranges, printable

_GAP = "  "
_NARROWEST = 12  # a column of wrapped cells; a revision has as many digits


def exit_0_on_sigterm() -> None:
    """For a command that runs until it is stopped. It ends at once, which the cache allows.

    An exception from a handler can be lost in a finalizer, or leave a lock held. And a handler
    does not run while the main thread is in a wait that began just after the signal.
    """
    heard, told = os.pipe()

    def leave() -> None:
        while signal.SIGTERM not in os.read(heard, 64):
            pass
        os._exit(0)

    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    signal.signal(signal.SIGTERM, lambda *_: None)
    spawn(leave, "sigterm")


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


def tell_error(error: Error, about: object = "") -> None:
    """With its notes, which are for this machine's user alone."""
    message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    tell(f"error: {about}: {message}" if about else f"error: {message}")


def say_json(value: object, *, one_line: bool = False) -> None:
    """With `one_line`, a script can read each of several as it comes."""
    import json

    print(json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=None if one_line else 2))


def say_wrapped(text: str, first: str = "") -> None:
    """A paragraph that hangs from `first`. No word is broken, so a source can be copied."""
    for line in _wrapped(printable(" ".join(text.split())), _columns() - len(first), " "):
        print(first + line)
        first = " " * len(first)


def say_table(heads: Sequence[str], rows: Iterable[Sequence[object]], *, right: str = "") -> None:
    """Aligned columns that fit the terminal. `right` names those that hold numbers.

    A first cell is never broken: if it is too long, or is all of its row, it has a line to itself.
    Other cells wrap after commas and spaces where they must.
    """
    table = [list(heads), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = _column_widths([row for row in table if len(row) > 1])
    for first, *rest in table:
        if not rest or _width(first) > widths[0]:
            print(first)
            first = ""
        cells = [_wrapped(cell, width, ", ") for cell, width in zip(rest, widths[1:], strict=False)]
        for line in itertools.zip_longest([first], *cells, fillvalue="") if rest else ():
            padded = (
                " " * (width - _width(cell)) + cell
                if head in right.split()
                else cell + " " * (width - _width(cell))
                for head, cell, width in zip(heads, line, widths, strict=True)
            )
            print(_GAP.join(padded).rstrip())


def _columns() -> int:
    """In a pipe nothing wraps, so that `grep` finds whole rows, unless COLUMNS asks for it."""
    is_fitted = sys.stdout.isatty() or os.environ.get("COLUMNS")
    return shutil.get_terminal_size().columns if is_fitted else sys.maxsize


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _column_widths(table: list[list[str]]) -> list[int]:
    firsts, *others = ([_width(cell) for cell in column] for column in zip(*table, strict=True))
    room, widths = _columns() - len(_GAP) * len(others), [max(column) for column in others]
    while firsts[0] + sum(widths) > room and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    return [max(it for it in firsts if it <= max(room - sum(widths), firsts[0])), *widths]


def _wrapped(text: str, width: int, after: str) -> list[str]:
    lines = [""]
    for word in re.split(f"(?<=[{after}])", text):
        if lines[-1] and _width((lines[-1] + word).rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return [line.rstrip() for line in lines]


def short_revision(revision: str) -> str:
    return revision[:12]


def layers_held(layers: Iterable[int], *, complete: bool = False) -> str:
    return "all" if complete else format_ranges(layers) or "none"


def ago(when: float) -> str:
    return f"{format_age(time.time() - when)} ago"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
