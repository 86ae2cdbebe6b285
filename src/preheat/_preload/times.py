"""A column of times, as logs write them and spreadsheets save them."""

import itertools
import re
from collections.abc import Sequence
from datetime import UTC, datetime

from preheat._errors import warn
from preheat._units import shown

_DAY = 86400.0
UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "days": _DAY}
# Spreadsheets count days from 1900. These are the years 2000 to 2050.
_SERIAL_DAYS = (36526, 54789)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_CLOCK = re.compile(
    r"(?:^|[\st,]+)(\d{1,4}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?\s*(?:([-+])(\d\d):?(\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_PLAIN = re.compile(r"[-+]?(\d{1,20}[.,]?\d{0,20}|[.,]\d{1,20})(e[-+]?\d{1,2})?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}}){{1,6}}({point}\d+)?")
    for mark, point in ((",", r"\."), (".", ","), (" ", "[.,]"), ("'", r"\."), ("\u2019", r"\."))
}


class CellError(Exception):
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
    readings = (*_attempt([cell], day_first=True), *_attempt([cell], day_first=False))
    return _is_number(cell) or readings != (None, None)


def read_times(cells: Sequence[str], unit: str | None) -> list[float]:
    """Seconds. `unit` is that of plain numbers, where the header gives one."""
    if not _is_number(cells[0]):
        times = _moments(cells)
        is_undated = all(_CLOCK.match(cell.lower()) for cell in cells)
        if is_undated and any(a - b > _DAY / 2 for a, b in itertools.pairwise(times)):
            warn("The times have no date, so they count as one day's. Past midnight, add dates.")
        return times
    numbers = _every(read_numbers(cells), cells)
    scale = UNITS[unit] if unit else _scale(numbers)
    return [number * scale for number in numbers]


def _scale(numbers: list[float]) -> float:
    low, high = min(numbers), max(numbers)
    if _SERIAL_DAYS[0] <= low <= high <= _SERIAL_DAYS[1] and any(n % 1 for n in numbers):
        warn("The times are read as a spreadsheet's days. For seconds, name the column `time (s)`.")
        return _DAY
    # No count of seconds since 1970 is this large, so these are its thousandths and smaller.
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if low * unit > 1e8), 1.0)


def _every(times: list[float | None], cells: Sequence[str]) -> list[float]:
    if None in times:
        index = times.index(None)
        raise CellError(
            index,
            f"cannot read the time {shown(cells[index])}. "
            "Write all times as seconds, or all as 2024-11-15 16:57:50.",
        )
    return [time for time in times if time is not None]


def _moments(cells: Sequence[str]) -> list[float]:
    first = _attempt(cells, day_first=True)
    if not any(re.match(r"\D*\d\d?[/-]\d\d?[/-]", cell) for cell in cells):
        return _every(first, cells)
    second = _attempt(cells, day_first=False)
    if None in first or None in second:
        return _every(min(first, second, key=lambda times: times.count(None)), cells)
    by_day, by_month = _every(first, cells), _every(second, cells)
    pairs = list(zip(by_day, by_month, strict=True))
    if len({round(day - month) for day, month in pairs}) == 1:  # the gaps agree
        return by_day
    in_order = [times for times in (by_day, by_month) if _is_sorted(times)]
    if len(in_order) == 1:
        return in_order[0]
    index = next(index for index, (day, month) in enumerate(pairs) if day != month)
    raise CellError(
        index,
        f"the date in {shown(cells[index])} may have the day or the month first. "
        "Save the dates as 2024-11-15.",
    )


def _is_sorted(times: list[float]) -> bool:
    return all(before <= after for before, after in itertools.pairwise(times))


def _attempt(cells: Sequence[str], *, day_first: bool) -> list[float | None]:
    times: list[float | None] = []
    for cell in cells:
        try:
            times.append(_moment(cell, day_first) if len(cell) < 100 else None)
        except (ValueError, OverflowError):
            times.append(None)
    return times


def _moment(cell: str, day_first: bool) -> float | None:
    """A time without a zone counts as UTC: only the gaps between requests matter."""
    if cell[4:5] == "-":
        try:
            moment = datetime.fromisoformat(cell)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except ValueError:
            pass
    text, seconds = cell.lower(), 0.0
    if clock := _CLOCK.search(text):
        text = text[: clock.start()]
        hour, minute, second, half, sign, zone_hour, zone_minute = clock.groups("")
        hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
        seconds = float(second.replace(",", ".") or 0)
        if seconds >= 61 or int(minute) > 59 or (text and hours > 24):
            return None
        seconds += hours * 3600 + int(minute) * 60
        seconds -= int(f"{sign}1") * (int(zone_hour or 0) * 3600 + int(zone_minute or 0) * 60)
        if not text:
            return seconds
    date = _date(_WEEKDAY.sub("", text), day_first)
    return None if date is None else date.timestamp() + seconds


def _date(text: str, day_first: bool) -> datetime | None:
    numbers = re.findall(r"\d+", text)
    words = [word for word in re.findall("[a-z]+", text) if word not in ("st", "nd", "rd", "th")]
    if len(words) == 1 and words[0][:3] in _MONTHS and len(numbers) == 2:
        day, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
        month = str(_MONTHS.index(words[0][:3]) + 1)
    elif words or len(numbers) != 3:
        return None
    elif len(numbers[0]) == 4:
        year, month, day = numbers
    elif day_first or "." in text:
        day, month, year = numbers
    else:
        month, day, year = numbers
    return datetime(int(year) + 2000 * (len(year) == 2), int(month), int(day), tzinfo=UTC)
