import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from preheat._errors import UsageError
from preheat._units import format_age, format_ranges, format_size, parse_age, parse_size


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("130MB", 130_000_000),
        ("8GiB", 8 << 30),
        ("8Gi", 8 << 30),
        (" 8 gb\n", 8 * 10**9),
        ("8\u00a0GB", 8 * 10**9),
        ("8G", 8 * 10**9),
        ("1.5GB", 1_500_000_000),
        ("1,5 GB", 1_500_000_000),
        ("0,500 GB", 500_000_000),
        (".5kB", 500),
        ("4.35GB", 4_350_000_000),
        ("1_000", 1000),
        ("1,000,000", 10**6),
        ("1,500.5 MB", 1_500_500_000),
        ("512 bytes", 512),
        ("0", 0),
        (4096, 4096),
        (np.int64(7), 7),
        (8e9, 8 * 10**9),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize(
    "typed",
    [
        *["", "GB", "lots", "-1GB", "8 gigs", "1.5", "1..5GB", "1.000.000", ".", "50%", "1e999"],
        *[-1, True, 1.5, float("inf"), float("nan"), None, b"8"],
        pytest.param("9" * 100_000, id="long"),
    ],
)
def test_nonsense_size_shows_the_right_form(typed):
    with pytest.raises(UsageError, match=r"PREHEAT_MAX_SIZE .{1,100}\. Write it as 130MB"):
        parse_size(typed, what="PREHEAT_MAX_SIZE")


def test_a_comma_that_could_be_either_is_refused():
    with pytest.raises(UsageError, match=r"Write 1500MB or 1\.5MB"):
        parse_size("1,500MB")


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (999, "999 B"),
        (1000, "1.00 kB"),
        (9_996, "10.0 kB"),
        (999_600, "1.00 MB"),
        (269_060_552, "269 MB"),
        (1_629_437_147, "1.63 GB"),
        (5 * 10**18, "5000 PB"),
    ],
)
def test_format_size(size, text):
    assert format_size(size) == text


@given(st.integers(0, 10**18))
def test_a_printed_size_can_be_typed_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("30d", 30 * 86400), ("12H", 43200), ("2 weeks", 14 * 86400), ("1.5m", 90), ("0", 0)],
)
def test_ages(typed, seconds):
    assert parse_age(typed) == seconds


@pytest.mark.parametrize("typed", ["30", "", "-1d", "soon", "3 fortnights", "6M"])
def test_nonsense_age_shows_the_right_form(typed):
    with pytest.raises(UsageError, match="Write"):
        parse_age(typed)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-5, "0 seconds"), (59.9, "59 seconds"), (3600, "1 hour"), (3 * 86400 + 5, "3 days")],
)
def test_format_age(seconds, text):
    assert format_age(seconds) == text


def test_format_ranges():
    assert format_ranges([7, *range(10, 20), 3, 2, 1, 0, 7]) == "0:4,7,10:20"
    assert format_ranges([]) == ""
