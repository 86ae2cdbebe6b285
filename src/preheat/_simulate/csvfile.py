"""Traces in CSV files, as logs write them and spreadsheets save them."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from preheat._errors import FormatError, UsageError, warn
from preheat._plans.textfile import read_text
from preheat._simulate.cells import UNITS, CellError, is_time, read_numbers, read_times
from preheat._simulate.trace import Trace
from preheat._units import parse_size, shown

MAX_TRACE_SIZE = 100_000_000
MAX_REQUESTS = 1_000_000
_TITLE_ROWS = 30  # how far down the header may be
_COLUMNS = {
    "time": ("time", "timestamp", "datetime", "date", "ts"),
    "model": ("model", "modelid", "modelname", "source"),
    "size": ("size", "bytes", "modelsize"),
}
_UNIT_NAMES = {"sec": "s", "secs": "s", "seconds": "s", "minutes": "min", "hours": "h"}
_UNIT = rf"[kmgt]i?b|b|bytes|utc|{'|'.join([*UNITS, *_UNIT_NAMES])}"
_COMMENT = re.compile(r"#+(\s|$)")  # not a spreadsheet's #N/A
_TOTALS = ("total", "grand total", "sum")
_FORM = "A trace has the columns time,model and, if you like, size."


class _Column(NamedTuple):
    """Where a column is, and the unit that its header names."""

    position: int
    unit: str = ""


def read_trace(path: str | os.PathLike[str]) -> Trace:
    name = os.fspath(path)
    # Names only tell models apart, which they still do in an encoding that is not known.
    text = read_text(path, "trace", MAX_TRACE_SIZE, errors="backslashreplace")
    if text.count("\n") > 2 * MAX_REQUESTS:  # a row may be followed by an empty line
        raise _too_long(name)
    lines: list[int] = []
    try:
        delimiter, columns, header = _layout(name, text)
        cells: dict[str, list[str]] = {key: [] for key in columns}
        for line, row in _requests(name, text, delimiter, columns, header):
            if len(lines) == MAX_REQUESTS:
                raise _too_long(name)
            lines.append(line)
            for key, column in columns.items():
                cells[key].append(row[column.position] if column.position < len(row) else "")
        if not lines:
            raise FormatError(f"{name} has a header but no requests.")
        return _trace(cells, columns)
    except CellError as error:
        raise FormatError(f"{name}, line {lines[error.index]}: {error.cause}") from None


def _too_long(name: str) -> FormatError:
    return FormatError(f"{name} has over {MAX_REQUESTS:,} rows. Replay a part of it.")


def _rows(name: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its first line's number."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise FormatError(f"{name}, line {line}: a cell has no end. Is a quote missing?") from None


def _layout(name: str, text: str) -> tuple[str, dict[str, _Column], tuple[int, list[str]]]:
    """The delimiter, the columns, and the header with its line (0 where there is none)."""
    opening = text[:50_000]
    tops = {
        delimiter: list(itertools.islice(_rows(name, opening, delimiter), _TITLE_ROWS))
        for delimiter in ",;\t| "
    }
    for delimiter, rows in tops.items():
        for line, row in rows:
            if len(row) > 1 and {"time", "model"} <= (columns := _header(row)).keys():
                return delimiter, columns, (line, row)
    for delimiter in ";\t|,":  # a comma comes last, since it may be a decimal one
        row = tops[delimiter][0][1] if tops[delimiter] else []
        if len(row) in (2, 3) and is_time(row[0]):
            return delimiter, _header(list(_COLUMNS)[: len(row)]), (0, [])
    first = shown(text.strip().partition("\n")[0])
    raise FormatError(f"{name}, line 1: {first} lacks a time or a model column. {_FORM}")


def _header(row: list[str]) -> dict[str, _Column]:
    names: dict[str, _Column] = {}
    for position, cell in enumerate(row):
        words = re.findall("[a-z]+", cell.lower())
        unit = words.pop() if len(words) > 1 and re.fullmatch(_UNIT, words[-1]) else ""
        names.setdefault("".join(words), _Column(position, _UNIT_NAMES.get(unit, unit)))
    columns = {
        key: names[spelling]
        for key, spellings in _COLUMNS.items()
        for spelling in reversed(spellings)
        if spelling in names
    }
    if "date" in names and "time" in names:
        columns["date"] = names["date"]
    return columns


def _requests(
    name: str, text: str, delimiter: str, columns: dict[str, _Column], header: tuple[int, list[str]]
) -> Iterator[tuple[int, list[str]]]:
    start, names = header
    width, time = len(names) or len(columns), columns["time"].position
    for line, row in _rows(name, text, delimiter):
        first = next(filter(None, row))
        if line <= start or row == names or _COMMENT.match(first):
            continue
        if first.lower().rstrip(":") in _TOTALS and not any(map(is_time, row[time : time + 1])):
            continue
        if any(row[width:]):
            raise FormatError(
                f"{name}, line {line}: the row has more cells than the {width} columns. "
                f"Put quotes around a value that holds {shown(delimiter)}."
            )
        yield line, row


def _trace(cells: dict[str, list[str]], columns: dict[str, _Column]) -> Trace:
    moments = cells["time"]
    if "date" in cells and re.match(r"\d\d?:\d\d", moments[0]):
        moments = [f"{date} {time}" for date, time in zip(cells["date"], moments, strict=True)]
    unit = columns["time"].unit
    times = read_times(moments, unit if unit in UNITS else None)
    models = [unicodedata.normalize("NFC", model) for model in cells["model"]]
    for index, model in enumerate(models):
        if not model:
            raise CellError(index, "the request names no model.")
        if "\n" in model:
            raise CellError(index, "the model's name goes past the line's end. Is a quote missing?")
    _warn_of_twins(models)
    sized = any(cells.get("size", ()))
    sizes: dict[Hashable, int] = dict.fromkeys(models, 1)
    if sized:
        sizes = _sizes(models, cells["size"], columns["size"].unit)
    requests = sorted(zip(times, models, strict=True), key=lambda request: request[0])
    return Trace(requests, {model: (model,) for model in sizes}, sizes, sized)


def _warn_of_twins(models: list[str]) -> None:
    """Case tells keys in a bucket apart, so such names stay two models."""
    firsts: dict[str, str] = {}
    for model in dict.fromkeys(models):
        plain = unicodedata.normalize("NFKC", model).casefold().rstrip(".")
        if (first := firsts.setdefault(plain, model)) != model:
            return warn(f"{shown(first)} and {shown(model)} count as two models. Is one misspelt?")


def _sizes(models: list[str], cells: list[str], unit: str) -> dict[Hashable, int]:
    """A model's size may be given on any of its rows. The largest counts."""
    sizes: dict[Hashable, int] = {}
    known: dict[str, int] = {}
    for index, number in enumerate(read_numbers(cells)):
        if (cell := cells[index]) and cell not in known:
            typed = cell if number is None else f"{number:.12f}{unit}"
            try:
                known[cell] = parse_size(typed)
            except UsageError as error:
                raise CellError(index, str(error).replace(typed, cell, 1)) from None
        if cell:
            sizes[models[index]] = max(known[cell], sizes.get(models[index], 0))
    for index, model in enumerate(models):
        if model not in sizes:
            raise CellError(index, f"{shown(model)} has no size. Give every model one, or none.")
    return sizes
