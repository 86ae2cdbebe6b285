"""Columns of numbers and of times. The whole column settles how a cell is to be read."""

import contextlib
import functools
import itertools
import re
from collections.abc import Sequence
from datetime import MAXYEAR, UTC, datetime, timedelta
from typing import TypeVar

from dateutil import parser

from preheat._errors import warn
from preheat._units import shown

T = TypeVar("T")

_DAY = 86400.0
UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "days": _DAY}
# Spreadsheets count days from 1900. These are the years 2000 to 2050.
_SERIAL_DAYS = (36526, 54789)
_NO_DATE, _OTHER_DATE = datetime(1000, 1, 1), datetime(1004, 3, 3)

_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([-/.]) ?(\d\d?)\2 ?\d\d")
_PAST_THE_HOUR = re.compile(r"(?<=\d):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d:])")
_PLAIN = re.compile(r"[-+]?(\d{1,20}[.,]?\d{0,20}|[.,]\d{1,20})(e[-+]?\d{1,2})?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}}){{1,6}}({point}\d+)?")
    for mark, point in ((",", r"\."), (".", ","), (" ", "[.,]"), ("'", r"\."), ("\u2019", r"\."))
}


class CellError(Exception):
    """A cell that cannot be read, by its index in the column."""

    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


def read_numbers(cells: Sequence[str]) -> list[float | None]:
    """Each cell's number, or None. The whole column tells whether `1,234` is a thousand."""
    cells = [cell.lower() for cell in cells]
    for mark, grouped in _GROUPED.items():
        marked = [cell for cell in cells if mark in cell]
        if not marked or not all(map(grouped.fullmatch, marked)):
            continue
        could_be_decimals = all(map(_PLAIN.fullmatch, marked))
        if could_be_decimals and mark == ".":
            continue
        if could_be_decimals and not any(map(str.isdigit, cells)):
            raise CellError(
                cells.index(marked[0]),
                f"the comma in {shown(marked[0])} may mark thousands or decimals. "
                "Save the numbers without separators, or with a decimal point.",
            )
        cells = [cell.replace(mark, "") for cell in cells]
        break
    return [float(cell.replace(",", ".")) if _PLAIN.fullmatch(cell) else None for cell in cells]


def _is_number(cell: str) -> bool:
    return any(form.fullmatch(cell.lower()) for form in (_PLAIN, *_GROUPED.values()))


def is_time(cell: str) -> bool:
    return _is_number(cell) or _moment(cell, day_first=False) is not None


def read_times(cells: Sequence[str], unit: str | None) -> list[float]:
    """Seconds. `unit` is that of plain numbers, where the header gives one."""
    if _is_number(cells[0]):
        numbers = _every(read_numbers(cells), cells)
        scale = UNITS[unit] if unit else _scale(numbers)
        return [number * scale for number in numbers]
    day_first = _is_day_first(cells)
    moments = [_moment(cell, day_first=day_first) for cell in cells]
    is_undated = moments[0] is not None and moments[0].year == _NO_DATE.year
    alike = [it if it and (it.year == _NO_DATE.year) == is_undated else None for it in moments]
    # A time without a zone counts as UTC: only the gaps between requests matter.
    times = [it.replace(tzinfo=it.tzinfo or UTC).timestamp() for it in _every(alike, cells)]
    if is_undated and any(a - b > _DAY / 2 for a, b in itertools.pairwise(times)):
        warn("The times have no date, so they count as one day's. Past midnight, add dates.")
    return times


def _scale(numbers: list[float]) -> float:
    low, high = min(numbers), max(numbers)
    if _SERIAL_DAYS[0] <= low <= high <= _SERIAL_DAYS[1] and any(n % 1 for n in numbers):
        warn("The times are read as a spreadsheet's days. For seconds, name the column `time (s)`.")
        return _DAY
    # No count of seconds since 1970 is this large, so these are its thousandths and smaller.
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if low * unit > 1e8), 1.0)


def _every(times: list[T | None], cells: Sequence[str]) -> list[T]:
    if None in times:
        index = times.index(None)
        raise CellError(
            index,
            f"cannot read the time {shown(cells[index])}. "
            "Write all times as seconds, or all as 2024-11-15 16:57:50.",
        )
    return [time for time in times if time is not None]


def _is_day_first(cells: Sequence[str]) -> bool:
    """For dates such as 11/12/2024. A number over 12 tells, and so do full stops."""
    dates: dict[tuple[int, int], int] = {}
    is_dotted, count = False, 0
    for index, cell in enumerate(cells):
        if match := _DAY_AND_MONTH.search(cell):
            dates.setdefault((int(match[1]), int(match[3])), index)
            is_dotted, count = match[2] == ".", count + 1
    by_day, by_month = ([at for date, at in dates.items() if date[n] > 12] for n in (0, 1))
    is_moot = not dates or (len(dates), count) == (1, len(cells))  # the gaps are the same
    if (by_day and by_month) or not (by_day or by_month or is_dotted or is_moot):
        index = max(by_day[:1] + by_month[:1] or [min(dates.values())])
        raise CellError(
            index,
            f"the date in {shown(cells[index])} may have the day or the month first. "
            "Save the dates as 2024-11-15.",
        )
    return not by_month


def _moment(cell: str, *, day_first: bool) -> datetime | None:
    """None unless the cell is a whole date, a time of day or both: dateutil would fill gaps."""
    if len(cell) > 100 or (cell[4:5] != "-" and _is_number(cell)):
        return None
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(cell)  # a hundred times as fast
    # dateutil is slow, so it reads each hour once.
    past = timedelta(0)
    if match := _PAST_THE_HOUR.search(cell):
        past = timedelta(minutes=int(match[1]), seconds=float((match[2] or "0").replace(",", ".")))
        cell = f"{cell[: match.start()]}:00{cell[match.end() :]}"
    hour = _parse(cell, day_first)
    return hour + past if hour and hour.year < MAXYEAR else None


@functools.lru_cache(4096)
def _parse(cell: str, day_first: bool) -> datetime | None:
    text = re.sub("(?i)(GMT|UTC)(?=[-+])", " ", cell)  # or the offset's sign would be turned round
    day_first &= _DAY_AND_MONTH.search(text) is not None
    with contextlib.suppress(ValueError, ArithmeticError, IndexError):
        moment, other = (
            parser.parse(text, default=default, dayfirst=day_first, tzinfos=_offset)
            for default in (_NO_DATE, _OTHER_DATE)
        )
        if other - moment in (timedelta(0), _OTHER_DATE - _NO_DATE):
            return moment
    return None


def _offset(name: str | None, seconds: int | None) -> int | None:
    if (name and seconds is None) or abs(seconds or 0) >= _DAY:
        raise ValueError(name)  # such as CST, which is three zones
    return seconds
