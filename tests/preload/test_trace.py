import re
from datetime import UTC, datetime, timedelta

import pytest

from preheat._errors import FormatError, PreheatWarning
from preheat._simulate import csvfile as module
from preheat._simulate.csvfile import read_trace

START = datetime(2024, 11, 12, 11, 57, 50, tzinfo=UTC)
GAPS = [0, 10, 4000, 90_000, 90_001]
MODELS = ["a", "café", "a", "007", "a"]
SIZES = {"a": 1_500_000_000, "café": 2000, "007": 5}
PLAIN = "%Y-%m-%d %H:%M:%S"


def table(time=PLAIN, size=str, row="{t},{m},{s}", header="time,model,size", start=START):
    lines = [header] if header else []
    for gap, model in zip(GAPS, MODELS, strict=True):
        moment = start + timedelta(seconds=gap)
        cell = moment.strftime(time) if isinstance(time, str) else time(moment.timestamp())
        lines.append(row.format(t=cell, m=model, s=size(SIZES[model])))
    return "\n".join(lines) + "\n"


SEMICOLONS = {"row": "{t};{m};{s}", "header": "time;model;size"}
SAVED = {
    "clean": table(),
    "bom and crlf": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": table().replace(",", "\t").encode("utf-16"),
    "sep line": "sep=;\n" + table(**SEMICOLONS),
    "title, gaps, total": "Requests, November\n,,\n" + table() + ",,\n\nTotal,5,\n",
    "quotes and spaces": table(row='"{t}", "{m}" , {s} ,', header=" Time ,MODEL,Size (bytes),"),
    "other columns": table(row="x,{s},{m},{t}", header="user,size,Model ID,Timestamp"),
    "no header": table(header=""),
    "newest first": "time,model,size\n" + "".join(table().splitlines(True)[:0:-1]),
    "date and time apart": table("%Y-%m-%d,%H:%M:%S", header="date,time,model,size"),
    "iso": table("%Y-%m-%dT%H:%M:%SZ"),
    "us": table("%m/%d/%Y %I:%M:%S %p"),
    "uk": table("%d/%m/%y %H:%M:%S"),
    "german": table("%d.%m.%Y %H:%M:%S", lambda n: f"{n:,}".replace(",", "."), **SEMICOLONS),
    "month names": table('"%a, %d %b %Y %H:%M:%S GMT"'),
    "year first": table("%Y/%m/%d %H:%M:%S", start=START.replace(day=3)),
    "javascript": table("%a %b %d %Y %H:%M:%S GMT+0100"),
    "seconds": table(str),
    "decimal commas": table(lambda t: f"{t:.2f}".replace(".", ","), **SEMICOLONS),
    "milliseconds": table(lambda t: int(t * 1000)),
    "a unit in the header": table(lambda t: t % 1e6 * 1000, header="time_ms,model,size"),
    "thousands": table(lambda t: f'"{t:,.0f}"', lambda n: f'"{n:,}"'),
    "scientific sizes": table(size="{:.2E}".format),
    "sizes with units": table(size=lambda n: f"{n / 1000} kB"),
    "sizes in gigabytes": table(size=lambda n: n / 1e9, header="time,model,size (GB)"),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path)

    return read


def assert_meaning(trace):
    times, models = zip(*trace.requests, strict=True)
    assert [time - times[0] for time in times] == pytest.approx(GAPS, abs=0.01)
    assert list(models) == MODELS
    assert trace.sizes == SIZES


@pytest.mark.parametrize("how", SAVED)
def test_a_trace_means_the_same_however_it_was_saved(read, how):
    assert_meaning(read(SAVED[how]))


def test_names_in_another_encoding_still_tell_models_apart(read):
    trace = read("time,model\n1,café\n2,cafè\n3,café\n".encode("cp1252"))
    assert (len(trace.requests), len(trace.sizes)) == (3, 2)


def test_zones_count(read):
    trace = read("time,model\nOct 27 2024 02:50 GMT+0200,a\nOct 27 2024 02:10 GMT+0100,b\n")
    (first, _), (second, last) = trace.requests
    assert (second - first, last) == (1200, "b")


def test_a_spreadsheets_day_numbers(read):
    with pytest.warns(PreheatWarning, match="spreadsheet's days"):
        assert_meaning(read(table(lambda t: t / 86400 + 25569)))


def test_times_without_dates_that_pass_midnight_are_pointed_out(read):
    read("time,model\n00:01:00,a\n23:59:00,b\n23:58:00,a\n")
    with pytest.warns(PreheatWarning, match="no date"):
        read("time,model\n23:59:00,a\n00:01:00,b\n")


def test_without_sizes_a_model_counts_one(read):
    trace = read("time,model\n2,b\n1,a\n2,a\n")
    assert trace.requests == [(1, "a"), (2, "b"), (2, "a")]
    assert (trace.sizes, trace.sized) == ({"a": 1, "b": 1}, False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("when,what\n1,a\n", "line 1: 'when,what' lacks a time or a model column"),
        ("time,model\n", "no requests"),
        ("time,model\n1,a\n\nsoon,b\n", "line 4: cannot read the time 'soon'"),
        ("time,model\n# A comment\n#N/A,a\n", "line 3: cannot read the time '#N/A'"),
        ("time,model\nnan,a\n", "line 2: cannot read the time"),
        ("time,model\n2024-02-30 10:00,a\n", "line 2: cannot read the time"),
        ("time,model\n2024-02-03 10:00:99,a\n", "line 2: cannot read the time"),
        ("time,model\n1,a\n2\n", "line 3: the request names no model"),
        ('time,model\n1,"a\n2,b\n', "line 2: the model's name goes past"),
        ("time,model\n1,5,a\n", "line 2: the row has more cells"),
        ("time,model,size\n1,a,5\n2,b,\n", "line 3: 'b' has no size"),
        ("time,model,size\n1,a,-5\n", "line 2: Cannot read size '-5'"),
        ("time;model\n1,250;a\n2,500;b\n", "line 2: the comma in '1,250' may mark thousands"),
        ("time,model\n1/2/2024 9:00,a\n1/3/2024 9:00,b\n", "line 2: the date in"),
        ("time,model\n13/2/2024,a\n2/14/2024,b\n", "line 3: the date in"),
        ("time,model\n2024-11-15 9:00,a\n10:00,b\n", "line 3: cannot read the time"),
        ("time,model\n2024-11-15,a\nNov 2024,b\n", "line 3: cannot read the time"),
        ("time,model\n2024-11-15,a\n20241116,b\n", "line 3: cannot read the time"),
        ("time,model\n2024-11-15 9:00 CST,a\n", "line 2: cannot read the time"),
        ("time,model\n2024-03-01,a\n3/4/2024,b\n", "line 3: the date in"),
        ("time,model\n10:00+9999,a\n", "line 2: cannot read the time"),
        (b"PK\x03\x04xlsx", "workbook"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, content, cause):
    with pytest.raises(FormatError, match=re.escape(cause)):
        read(content)


def test_too_many_rows(read, monkeypatch):
    monkeypatch.setattr(module, "MAX_REQUESTS", 4)
    with pytest.raises(FormatError, match="over 4 rows"):
        read(table())


def test_names_that_differ_only_in_case_are_pointed_out(read):
    with pytest.warns(UserWarning, match="'chat' and 'Chat' count as two"):
        assert read("time,model\n1,chat\n2,Chat").sizes == {"chat": 1, "Chat": 1}
