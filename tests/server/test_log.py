"""What the server tells its operator."""

import json
import logging
import os
import re
import threading
import weakref
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import preheat
from preheat._errors import OriginError
from preheat._server import log, transfer_log
from tests.server.helpers import (
    MIB,
    PATIENT,
    add,
    end_stalls,
    llama,
    one_file,
    read_until_cut,
    receive_wrong_bytes,
    serve,
    size_of,
    until,
)
from tests.server.test_swarm import swarm
from tests.support import faults, models
from tests.support.preheat_server import PreheatServer
from tests.support.versions import stepped, trained

__all__ = ["serve"]
TOKEN, WRITE_TOKEN = "the-read-token", "the-write-token"
JSON = {"PREHEAT_LOG_FORMAT": "json"}
UNTIL_EXIT = {"transfer_log._QUIET": 600}  # so that a busy machine cuts no transfer in two
FORGED = 'a\n2026-01-01T00:00:00.000Z INFO sent\r\x1b[2J\x85\u2028\u2029\u202e\udcff" x="\\'


def line(as_json, **fields):
    record = logging.makeLogRecord({"msg": "sent", "levelname": "INFO", "fields": fields})
    return log.LineFormatter(as_json=as_json, tokens=[TOKEN, ""]).format(record)


def test_a_plain_line_is_rounded_and_a_json_one_exact():
    size = log.Size(269_123_456)
    fields = {"source": "hf://gpt2@main", "bytes": size, "from": {"a:1": size}, "n": 0, "no": None}
    plain = 'INFO sent source=hf://gpt2@main bytes=269MB from="a:1 269MB" n=0'
    assert line(False, **fields).partition(" ")[2] == plain
    assert json.loads(line(True, **fields))["from"] == {"a:1": 269_123_456}


def test_no_text_forges_a_line_or_a_field():
    plain, in_json = line(False, file=FORGED, n=1), line(True, file=FORGED)
    assert (plain.isprintable(), in_json.isprintable()) == (True, True)
    assert re.fullmatch(r'\S+ INFO sent file="([^"\\]|\\.)*" n=1', plain)
    assert json.loads(in_json)["file"] == FORGED
    assert len(line(False, file="a" * MIB)) < 4096


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "https://user:SECRET@host/a",
        "s3://key:SECRET@bucket/a",
        "Cannot read https://host/a?X-Amz-Signature=SECRET&b=SECRET.",
        f"/xet/data/{'SECRET' * 9}.{'0' * 32}/0-1",
        f"hf_{'SECRET' * 6}",
        f"/{TOKEN}/",
    ],
)
def test_a_credential_in_any_text_is_blanked_out(as_json, text):
    assert not re.search(f"SECRET|{TOKEN}", line(as_json, reason=text))


def test_requests_add_up_until_a_pause_and_a_long_transfer_reports_on_the_way(monkeypatch, caplog):
    clock, transfers = SimpleNamespace(now=0.0), transfer_log.TransferLog()
    monkeypatch.setattr(transfer_log, "time", SimpleNamespace(monotonic=lambda: clock.now))
    caplog.set_level(logging.INFO, "preheat.server")

    def after(seconds):
        clock.now += seconds
        transfers.tidy()

    for client in "aab":
        with transfers.request("sent", "s", client=client) as transfer:
            after(0.25)
            with transfer.moving():
                after(0.5)
            transfer.count("f", 10, 7, {"cache": 10})
    assert not caplog.records
    after(2)
    with pytest.raises(OriginError), transfers.request("sent", "s", client="a"):  # noqa: PT012
        after(60)
        raise OriginError("It is down.")
    after(2)
    names = "client", "bytes", "wire", "seconds", "waited", "requests", "error"
    assert [(it.msg, *map(it.fields.get, names)) for it in caplog.records] == [
        ("sent", "a", 20, 14, 1.5, 0.5, 2, ""),
        ("sent", "b", 10, 7, 0.75, 0.25, 1, ""),
        ("sending", "a", 0, None, 60, 60, 1, ""),
        ("sent", "a", 0, None, 60, 60, 1, "It is down."),
    ]


@pytest.mark.parametrize("stopped", [False, True])
def test_lines_that_no_one_reads_are_dropped_and_then_counted(monkeypatch, stopped):
    monkeypatch.setattr(log, "_WAITING", 10)
    monkeypatch.setattr(log, "_LAST_WRITES", 0)
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as writer, ExitStack() as serving:
        monkeypatch.setattr("sys.stderr", writer)
        serving.enter_context(log.logging_to_stderr(as_json=True, tokens=[]))
        for _ in range(1000):
            log.log("filler", text="x" * 1000)
        if stopped:
            serving.close()
        written = dropped = 0
        while written + dropped < 1000:
            entry = json.loads(reader.readline())
            written += entry["event"] == "filler"
            dropped += entry.get("lines", 0)
    assert (written + dropped, dropped > 0) == (1000, True)


def test_an_error_that_nothing_catches_is_one_line_with_no_credential(capfd):
    def fail():
        raise ValueError(f"{TOKEN}\nforged")

    with log.logging_to_stderr(as_json=True, tokens=[TOKEN]):
        (thread := threading.Thread(target=fail)).start()
        thread.join()
        reference = weakref.ref(set(), lambda _: fail())
    entries = map(json.loads, capfd.readouterr().err.splitlines())
    assert reference() is None
    assert [it["traceback"].rpartition("Error: ")[2] for it in entries] == ["***\nforged"] * 2


def test_a_fetch_that_fails_before_its_first_byte_is_logged_and_a_refusal_is_not(caplog):
    transfers = transfer_log.TransferLog()
    for direction in ("sent", "fetched"):
        with pytest.raises(OriginError), transfers.request(direction, "s"):
            raise OriginError("It is down.")
    transfers.close()
    assert [(it.msg, it.fields["error"]) for it in caplog.records] == [("fetched", "It is down.")]


def test_a_slow_lookup_and_a_second_fetch_are_explained(hub, serve):
    server = serve(limits={"snapshots._SLOW": 0.2}, **JSON)
    url, data = one_file(hub, 1000)
    hub.fail(faults.stall(seconds=0.2), path="/api/*")
    hub.fail(faults.flip())
    assert server.get(url).data == data
    assert server.stop() == 0
    [lookup], [discarded] = server.events("slow_lookup"), server.events("discarded")
    assert lookup["seconds"] >= 0.2
    assert discarded["source"].startswith(lookup["source"] + "@")
    assert (discarded["file"], "SHA" in discarded["reason"].upper()) == ("data.bin", True)


def test_a_server_whose_stderr_is_full_serves_and_stops(hub, tmp_path):
    blocked = "import os\nreading, writing = os.pipe()\nos.dup2(writing, 2)\n"
    url, data = one_file(hub, 1000)
    with PreheatServer(tmp_path, prelude=blocked) as server:
        assert {server.get("/" + "x" * 1900).status for _ in range(100)} == {404}
        assert server.get(url).data == data
        assert server.stop() == 0


def test_pulls_pushes_evictions_and_refusals(hub, serve, tmp_path, monkeypatch):
    tokens = {"PREHEAT_TOKEN": TOKEN, "PREHEAT_WRITE_TOKEN": WRITE_TOKEN}
    server = serve(limits=UNTIL_EXIT, PREHEAT_MAX_SIZE="12MB", **tokens, **JSON)
    for name, value in tokens.items():
        monkeypatch.setenv(name, value)
    repo = add(hub, files := llama(shards=2))
    for path in files:
        assert server.get(f"/{repo}/resolve/main/{path}", token=TOKEN).status == 200
    cache = preheat.Cache(tmp_path / "client", servers=server.url)
    folder = cache.pull(repo)
    cache.push(folder, "preheat://team/tuned")
    (large, data), (broken, _) = one_file(hub, 7 * MIB), one_file(hub, 7 * MIB)
    assert server.get(large, token=TOKEN).data == data
    until(lambda: not server.metric("preheat_transfers"))  # only then can it be evicted
    reply, _ = receive_wrong_bytes(hub, server, broken, token=TOKEN)
    end_stalls(hub)
    read_until_cut(reply)
    secret = {"source": "https://user:SECRET@host/a%0A?sig=SECRET", "token": "SECRET"}
    assert server.get("/v1/snapshot", fields=secret, token="SECRET").status == 401
    assert server.get(f"/{repo}/resolve/main/optional.json", token=TOKEN).status == 404
    assert server.stop() == 0

    total, [stock, own, _, cut] = size_of(files), server.events("sent")
    assert stock["source"].startswith(f"hf://{repo}@")
    assert (stock["via"], stock["client"], stock["files"]) == ("hub", "127.0.0.1", len(files))
    assert stock["bytes"] == total == stock["origin"] + stock.get("cache", 0)
    assert (own["via"], own["program"], own["cache"]) == ("api", "preheat", own["bytes"])
    assert (cut["level"], cut["unfinished"], "error" in cut) == ("WARNING", 1, True)
    fetched = server.events("fetched")
    assert {host for it in fetched for host in it["from"]} == {hub.url.removeprefix("http://")}
    assert fetched[0]["bytes"] >= total
    [published], [received] = server.events("published"), server.events("received")
    assert published["source"].startswith(received["source"] + "@")
    assert 0 < received["bytes"] <= total
    assert any(large.split("/")[2] in it["source"] for it in server.events("evicted"))
    [refused] = [it for it in server.events("refused") if it["status"] != 404]
    assert (refused["request"], refused["kind"]) == ("GET /v1/snapshot", "denied")
    assert not re.search(f"optional|SECRET|{TOKEN}|{WRITE_TOKEN}", server.log)


def test_members_say_who_gave_what_and_who_is_gone(hub, tmp_path):
    tensors = trained()
    prelude = PATIENT + (
        "import os\nos.environ['PREHEAT_LOG_FORMAT'] = 'json'\n"
        "from preheat._server import transfer_log\ntransfer_log._QUIET = 600\n"
    )
    repo, path = add(hub, {"a": b""}), "model.safetensors"
    with swarm(tmp_path, hub, 2, prelude=prelude) as (first, second):
        address = first.url.removeprefix("http://")
        for version in (tensors, stepped(tensors)):
            commit = hub.add(repo, files := models.checkpoint(version))
            for member in (first, second):
                assert member.get(f"/{repo}/resolve/{commit}/{path}").data == files[path]
        until(lambda: second.metric("preheat_members", state="up") == 1)
        taken, wire = (second.metric(f"preheat_peer{it}_bytes_total") for it in ("", "_wire"))
        assert wire < 0.6 * taken
        until(lambda: first.metric("preheat_piece_bytes_total") >= taken)
        first.stop()
        url, data = one_file(hub, 1000)
        assert second.get(url).data == data
        until(lambda: second.metric("preheat_members", state="down") == 1)
        second.stop()

    whole, delta = [it for it in second.events("fetched") if repo in it["source"]]
    assert whole["from"][address] + delta["from"][address] == taken
    assert delta["wire"] < delta["bytes"] / 4
    assert [it["peers"] for it in second.events("sent")[:2]] == [len(files[path])] * 2
    given = [it for it in first.events("sent") if it["via"] == "swarm"][-1]
    assert given["wire"] < given["deltas"] / 4
    changes = second.events("member")[-2:]
    assert [(it["address"], it["state"]) for it in changes] == [(address, "up"), (address, "down")]
    assert changes[-1]["reason"]


def test_an_unknown_format_is_refused(cli):
    done = cli("serve", "--log-format", "xml")
    assert (done.returncode, "plain or json" in done.stderr) == (2, True)
