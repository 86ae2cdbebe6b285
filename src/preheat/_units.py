"""Sizes, ages and ranges, as people type and read them."""

import itertools
import numbers
import re
from collections.abc import Iterable
from fractions import Fraction

from preheat._errors import UsageError

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgtp", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {
    word: seconds
    for seconds, words in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (7 * 86400, "w wk wks week weeks"),
        (30 * 86400, "mo month months"),
        (365 * 86400, "y yr yrs year years"),
    )
    for word in words.split()
}
_AGES = ("year", "month", "week", "day", "hour", "minute", "second")

# The lengths are bounded, so that no input makes a huge number.
_AMOUNT = re.compile(r"([0-9.,][0-9.,_]{0,39})\s*([A-Za-z]*)")
_PLAIN = re.compile(r"(?:[0-9]+(?:_[0-9]+)*)?(?:[.,][0-9]+)?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_PART = re.compile(r"\+?((?:[0-9]{1,9}[.,]?[0-9]{0,30}|[.,][0-9]{1,30})(?:e-?[0-9]{1,2})?)\s*(%?)")


def parse_size(value: int | str, *, what: str = "size") -> int:
    """Bytes, from a number of them or from text such as `130MB` (decimal) or `8GiB` (binary)."""
    given: object = value
    if isinstance(given, str):
        number, unit = _amount(given, what)
        scale = _BYTES.get(unit.lower())
        if number is not None and scale and (scale > 1 or number.denominator == 1):
            return int(number * scale)
    elif not isinstance(given, bool):
        whole = isinstance(given, numbers.Integral) or (
            isinstance(given, float) and given.is_integer()
        )
        if whole and int(value) >= 0:
            return int(value)
    raise UsageError(
        f"Cannot read {what} {shown(value)}. "
        "Write it as 130MB, 1.5GB, 8GiB (binary) or a whole number of bytes."
    )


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


def format_size(n: float) -> str:
    """Three significant digits in decimal units: `269 MB`, `1.63 GB`."""
    if abs(n) < 999.5:
        return f"{n:.0f} B"
    for unit in ("kB", "MB", "GB", "TB", "PB"):
        n /= 1000
        if abs(n) < 999.5 or unit == "PB":
            break
    decimals = 2 if abs(n) < 9.995 else 1 if abs(n) < 99.95 else 0
    return f"{n:.{decimals}f} {unit}"


def parse_age(text: str) -> float:
    """Seconds, from text such as `30d`, `12h` or `2 weeks`."""
    number, unit = _amount(str(text), "age")
    if unit == "M":  # Other tools read it as months; taking it as minutes would prune everything.
        raise UsageError(f"The age {shown(text)} is ambiguous. Write 6mo or 6min.")
    if number == 0 and not unit:
        return 0.0
    if number is None or unit.lower() not in _SECONDS:
        raise UsageError(
            f"Cannot read age {shown(text)}. Write a number and a unit: 30d, 12h, 45min or 2 weeks."
        )
    return float(number * _SECONDS[unit.lower()])


def format_age(seconds: float) -> str:
    """The largest whole unit, rounded down: `3 days`, `1 hour`, `0 seconds`."""
    unit = next((unit for unit in _AGES if seconds >= _SECONDS[unit]), "second")
    count = int(max(seconds, 0) // _SECONDS[unit])
    return f"{count} {unit}{'' if count == 1 else 's'}"


def format_ranges(numbers: Iterable[int]) -> str:
    """Half-open runs, as `--layers` takes them: `0:4,7,10:20`."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0]):
        run = [number for _, number in pairs]
        parts.append(f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0]))
    return ",".join(parts)


def shown(value: object) -> str:
    """What a user gave, short enough to quote in a message."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "(a huge number)"
    return text if len(text) <= 100 else text[:97] + "..."


def _amount(text: str, what: str) -> tuple[Fraction | None, str]:
    """The number and the unit. The number is None where there is none to read."""
    match = _AMOUNT.fullmatch(text.strip())
    if not match:
        return None, ""
    digits, unit = match.groups()
    if _AMBIGUOUS.fullmatch(digits):
        whole, rest = digits.split(",")
        raise UsageError(
            f"The comma in {what} {shown(text)} is ambiguous. "
            f"Write {whole}{rest}{unit} or {whole}.{rest.rstrip('0') or '0'}{unit}."
        )
    if _GROUPED.fullmatch(digits):
        return Fraction(digits.replace(",", "")), unit
    if _PLAIN.fullmatch(digits):
        return Fraction(digits.replace("_", "").replace(",", ".")), unit
    return None, unit


def printable(text: str, *, lines: bool = False) -> str:
    """`text` with its control characters spelt out, so that a name cannot steer a terminal."""
    if text.isprintable():
        return text
    kept = "\n" if lines else ""
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)
