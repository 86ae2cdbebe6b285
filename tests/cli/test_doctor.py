"""`doctor`, and `profile` through a server, on real parts. test_judgement.py has the verdicts."""

import os
import socket
from pathlib import Path

import pytest

import preheat
from preheat._diagnosis import doctor, network, sampling, settings
from preheat._origins import clouds
from preheat._system import disk
from tests.support import faults, models
from tests.support.preheat_server import PreheatServer
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, stack, until

TOKEN = "the-servers-secret"


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def problems(run, *arguments):
    return "\n".join(run("doctor", *arguments, "--json", code=1).json["problems"])


@pytest.fixture
def whole_bursts(monkeypatch):
    """A burst that is cut off by the clock may not have made all of its requests."""
    monkeypatch.setattr(sampling, "_SECONDS", 60)


def test_an_origin_is_asked_little_and_nothing_is_kept(hub, cache, run, monkeypatch, whole_bursts):
    steps = [(count, most // 1000) for count, most in network._ORIGIN_STEPS]
    monkeypatch.setattr(network, "_ORIGIN_STEPS", steps)
    monkeypatch.setattr(network, "scales", lambda samples: True)
    pinned = add(hub, stack(), shards=2, **{"pytorch_model.bin": bytes(5 * MB)})
    found = run("doctor", SOURCE, "--json").json
    assert not cache.path.exists()
    assert (len(hub.requests), hub.sent(WEIGHTS) <= 64_002) == (2 + 23, True)
    samples = found["measured"]["network"]["origin"]["samples"]
    assert (found["source"], [it["connections"] for it in samples]) == (pinned, [1, 4, 16])
    assert found["measured"]["model"]["size"] == pytest.approx(4 * MB, rel=0.001)

    cache.load(SOURCE, layers=0, framework="numpy")
    before = files_in(cache.path)
    assert "of which 1.05 MB is here already" in run("doctor", SOURCE).out
    assert files_in(cache.path) == before


def test_no_origin_is_asked_without_a_source_or_offline(hub, run, monkeypatch):
    assert "Give a source" in run("doctor").out
    monkeypatch.setenv("PREHEAT_OFFLINE", "1")
    monkeypatch.setenv("PREHEAT_SERVERS", hub.url)
    assert "PREHEAT_OFFLINE" in problems(run, SOURCE)
    assert not hub.requests


def test_offline_a_model_is_a_problem_until_it_is_all_here(hub, cache, run, monkeypatch):
    add(hub, stack())
    cache.load(SOURCE, layers=0, framework="numpy")
    monkeypatch.setenv("PREHEAT_OFFLINE", "1")
    assert "PREHEAT_OFFLINE" in problems(run, SOURCE)
    preheat.Cache(offline=False).pull(SOURCE)
    hub.reset()
    found = run("doctor", SOURCE, "--json").json
    assert (found["problems"], hub.requests) == ([], [])
    assert "all here" in found["advice"]


def test_settings_and_logins_are_shown_and_no_secret(hub, run, monkeypatch, nowhere):
    hub.add(REPO, models.llama(layers=1), private="saved-secret")
    saved = Path(os.environ["HF_HOME"], "token")
    saved.parent.mkdir()
    saved.write_text("saved-secret")
    for name, value in {
        "HF_TOKEN": TOKEN,
        "PREHEAT_TOKEN": TOKEN,
        "HTTPS_PROXY": nowhere.replace("//", "//me:secret@"),
        "https_proxy": "me:1/secret@" + nowhere.partition("//")[2],
        "AWS_SESSION_TOKEN": "secret",
        "PREHEAT_MAX_SIZE": "1GB",
        "PREHEAT_SERVER": "secret",
        "PREHEAT_SERVICE_HOST": "set by Kubernetes",
    }.items():
        monkeypatch.setenv(name, value)
    found = run("doctor", SOURCE, "--json", code=1).json
    assert found["logins"] == [{"to": "the hub", "found_in": str(saved)}]
    assert found["problems"] == [
        "PREHEAT_SERVER is set, and does nothing. Did you mean PREHEAT_SERVERS?"
    ]
    shown = {it["name"]: (it["value"], it["is_default"]) for it in found["settings"]}
    assert shown["PREHEAT_MAX_SIZE"] == ("1.00 GB", False)
    assert shown["PREHEAT_POLICY"] == ("demand", True)
    assert shown["HTTPS_PROXY"] == (f"{nowhere}, with a login", False)
    assert "secret" not in str(found) + str(run("doctor", code=1))
    url = hub.url.replace("//", "//me:secret@") + "/a/b/c.gguf?signature=secret"
    assert "secret" not in str(run("doctor", url, code=1))


def test_every_setting_is_known_to_it(cache):
    pinned = (Path(__file__).parents[1] / "surface.txt").read_text().splitlines()
    known = {*settings._own(cache._core.settings), *settings._OWN_SECRETS, *settings._OWN_OTHERS}
    assert {it.split()[1] for it in pinned if it.startswith("setting ")} - known == {"PREHEAT_RUN"}


def test_what_is_wrong_at_an_origin_is_named(hub, run, monkeypatch):
    hub.add(REPO, models.llama(layers=1), private="right")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    assert "HF_TOKEN" in problems(run, SOURCE)
    monkeypatch.setenv("HF_TOKEN", "right")
    hub.fail(faults.ignore_range(), times=None)
    origin = run("doctor", SOURCE, "--json").json["measured"]["network"]["origin"]
    assert (origin["has_ranges"], len(origin["samples"])) == (False, 1)
    hub.latency = 2
    monkeypatch.setattr(doctor, "_RESOLVING", 0.1)
    assert "did not answer" in problems(run, SOURCE)


def test_a_refusal_that_a_load_rides_out_is_no_broken_origin(hub, run, whole_bursts):
    add(hub, stack(1))
    first, one_of_four = (hub.fail(faults.status(503), after=count) for count in (0, 4))
    found = run("doctor", SOURCE, "--json").json
    assert (first.hits, one_of_four.hits, found["problems"]) == (1, 1, [])
    assert [it["failed"] for it in found["measured"]["network"]["origin"]["samples"]] == [0, 1]


def test_a_cold_profile_is_cold_and_on_the_caches_disk(hub, cache, run):
    add(hub, stack(2))
    run("pull", SOURCE, "--hf-cache")
    seen = []
    hub.fail(faults.call(lambda: seen.extend(cache.path.glob("preheat-profile-*"))))
    rows = run("profile", SOURCE, "--cold", "--json").json["layers"]
    assert ([row["tier"] for row in rows], len(seen)) == (["origin"] * 2, 1)
    assert not seen[0].exists()


def test_a_buckets_login_and_its_metadata_service(hub, minio, run, monkeypatch, nowhere):
    add(hub, stack(1))
    source = minio.put(models.llama(layers=1), "model")
    [login] = run("doctor", source, "--json").json["logins"]
    assert login == {"to": "the bucket", "found_in": "AWS_ACCESS_KEY_ID"}
    asked = []
    monkeypatch.setattr(clouds, "METADATA_URL", nowhere)
    monkeypatch.setattr(clouds, "_answers", lambda url, *_: asked.append(url))
    for name in [it for it in os.environ if "ACCESS_KEY" in it or "METADATA" in it]:
        monkeypatch.delenv(name)
    run("doctor")
    run("doctor", SOURCE)
    assert asked == []
    assert "No credentials were used:" in problems(run, source)
    assert set(asked) == {nowhere}


@pytest.mark.parametrize(
    ("source", "endpoint", "login"),
    [
        ("gs://bucket/model", "GOOGLE_BASE_URL", "GOOGLE_BEARER_TOKEN"),
        ("az://bucket/model", "AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_KEY"),
    ],
)
def test_a_login_is_named_though_it_is_refused(hub, run, monkeypatch, source, endpoint, login):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv(endpoint, hub.url)
    monkeypatch.setenv(login, "secret00")
    done = run("doctor", source, code=1)
    assert (f"from {login}" in done.out, "secret" in str(done)) == (True, False)


def test_a_cache_that_cannot_take_the_model(hub, run, monkeypatch, tmp_path):
    add(hub, stack(1))
    with monkeypatch.context() as scene:
        scene.setattr(disk, "free_space", lambda path: 1000)
        assert "1.00 kB free, and the model needs 1.05 MB" in problems(run, SOURCE)
    (tmp_path / "file").touch()
    monkeypatch.setenv("PREHEAT_CACHE", str(tmp_path / "file" / "cache"))
    assert "cannot be written" in problems(run, SOURCE)
    local = models.write(models.llama(layers=1), tmp_path / "local")
    assert run("doctor", local, "--json").json["cause"] == "disk"


def test_through_a_server(hub, run, monkeypatch, tmp_path, nowhere):
    add(hub, stack(4, 300_000))
    with PreheatServer(
        tmp_path / "server", "--peers", nowhere, env={"PREHEAT_TOKEN": TOKEN}
    ) as server:
        monkeypatch.setenv("PREHEAT_SERVERS", f"{server.url},{nowhere}")
        said = problems(run)
        assert ("wants its token" in said, nowhere.partition("//")[2] in said) == (True, True)
        assert server.get("/v1/filler").status == 401
        monkeypatch.setenv("PREHEAT_SERVERS", server.url)
        monkeypatch.setenv("PREHEAT_TOKEN", TOKEN)

        cold = run("doctor", SOURCE, "--json").json["measured"]["network"]
        assert (cold["held"], len(cold["servers"][0]["samples"])) == (0, 1)
        assert cold["servers"][0]["is_local"]
        assert not list(server.cache.glob("files/*"))  # it was made to fetch nothing

        profile = run("profile", SOURCE, "--cold", "--json").json
        assert ({row["tier"] for row in profile["layers"]}, profile["problems"]) == ({"server"}, [])
        hub.reset()
        warm = run("doctor", SOURCE, "--json").json["measured"]["network"]
        assert (warm["held"], warm["origin"]["samples"], hub.sent(WEIGHTS)) == (1, [], 2)

        add(hub, stack(2), "org/other")  # as its own member, it fetches for the client
        monkeypatch.setenv("PREHEAT_CACHE", str(server.cache))
        rows = run("profile", "org/other", "--json").json["layers"]
        assert [(row["tier"], row["fetched"]) for row in rows] == [("server", MB)] * 2


def test_a_client_that_takes_no_filler_is_dropped_and_logged(tmp_path):
    limits = {"sender._STALL": 0.1, "transfer_log._QUIET": 0.05, "app._TICK": 0.05}
    with (
        PreheatServer(tmp_path, "--public", "org/*", "--log-format=json", limits=limits) as server,
        socket.create_connection(("127.0.0.1", server.port), 60) as client,
    ):
        client.sendall(b"GET /v1/filler HTTP/1.1\r\nHost: example\r\n\r\n")
        until(lambda: server.events("sent"))
        [line] = server.events("sent")
        assert (line["source"], line["client"]) == ("filler", "127.0.0.1")
        assert "stalled" in line["error"]
        assert len(client.makefile("rb").read()) < sampling.FILLER_SIZE
