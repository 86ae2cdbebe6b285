"""Compression and deltas between a server and its clients, counted on a real connection."""

import base64
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from blake3 import blake3

import preheat
from preheat import _codec
from preheat._origins import frames
from preheat._origins.frames import BASES_HEADER, FRAMES_HEADER, KEYS_HEADER
from preheat._origins.pace import CodingPace, is_this_machine
from tests.server.helpers import MIB, ProxyNginx, add, serve, shared_server, size_of, together
from tests.server.proxy import Proxy
from tests.server.test_swarm import pulled, swarm
from tests.support import models
from tests.support.bridge import Bridge
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer
from tests.support.versions import stepped, trained, with_lora

__all__ = ["serve"]
pair, hub, server = shared_server()

WEIGHTS = "model.safetensors"


class Node:
    """A client, with a cache of its own, at the far end of a link that counts bytes."""

    def __init__(self, folder, link):
        self.link, self.cache = link, preheat.Cache(folder, servers=[link.url])

    def pull(self, source, files):
        """What went over the link, both ways, as a share of the files."""
        before = self.link.passed + self.link.asked
        assert models.read(self.cache.pull(source)) == files
        return (self.link.passed + self.link.asked - before) / size_of(files)


@pytest.fixture
def remote(monkeypatch):
    """The server seems to be on another machine."""
    monkeypatch.setattr("preheat._origins.frames.is_this_machine", lambda host: False)


@pytest.fixture
def node(server, tmp_path):
    with Proxy(server) as link:
        yield Node(tmp_path / "node", link)


def warm(server, source, files):
    for path in files:
        assert server.get("/v1/file", fields={"source": source, "path": path}).data == files[path]


def commit(hub, repo, tensors, shards=1):
    """A new revision: its pinned source, and its files."""
    files = models.checkpoint(tensors, shards)
    return f"hf://{repo}@{hub.add(repo, files)}", files


def started(hub, node, tensors):
    """A repo whose first revision the node and its server have."""
    node.pull(repo := add(hub, files := models.checkpoint(tensors)), files)
    return repo


def ask(server, repo, start, end, headers, **options):
    query = {"source": f"hf://{repo}", "path": WEIGHTS}
    headers = {"Range": f"bytes={start}-{end - 1}", **headers}
    return server.get("/v1/file", fields=query, headers=headers, **options)


# Compression


@pytest.mark.parametrize("is_cached", [False, True])
def test_weights_cross_a_link_compressed(hub, server, node, remote, is_cached):
    repo = add(hub, files := models.checkpoint(trained(), shards=2))
    if is_cached:
        warm(server, f"hf://{repo}", files)
    names = "preheat_coded_bytes_total", "preheat_wire_bytes_total"
    before = [server.metric(name, coding="compression") for name in names]
    assert node.pull(repo, files) < 0.7
    raw, wire = np.subtract([server.metric(name, coding="compression") for name in names], before)
    assert raw == pytest.approx(size_of(files), rel=0.01)
    assert wire == pytest.approx(node.link.passed, rel=0.01)


def test_nothing_is_compressed_on_loopback(hub, server, node):
    before = server.metric("preheat_coded_bytes_total")
    started(hub, node, trained())
    assert server.metric("preheat_coded_bytes_total") == before
    # Nor when the node names a base that the server lacks, and one that is of no use.
    tensors = trained()
    own = add(hub, models.checkpoint(tensors))
    preheat.Cache(node.cache.path, servers=[]).pull(own)
    assert node.pull(*commit(hub, own, stepped(tensors))) > 0.99
    assert all(map(is_this_machine, ["localhost", "127.0.0.1", "127.0.0.2"]))


def test_another_machine_gets_compressed_bytes_and_the_servers_own_does_not(hub, tmp_path):
    repo = add(hub, files := models.checkpoint(trained()))
    with Bridge() as lan:
        home, other = lan.host(), lan.host()
        env = {"HF_ENDPOINT": home.serve(hub.url), "PREHEAT_TOKEN": "word"}
        with PreheatServer(tmp_path / "server", env=env, host=home) as server:
            for host in (home, other):
                assert not server.metric("preheat_coded_bytes_total")
                own = {"PREHEAT_SERVERS": server.url, "PREHEAT_CACHE": str(tmp_path / host.name)}
                command = [sys.executable, "-m", "preheat", "pull", repo]
                done = host.run(command, env=os.environ | env | own, capture_output=True, text=True)
                assert models.read(Path(done.stdout.strip())) == files
        assert other.received < 0.75 * size_of(files)


def test_bytes_that_do_not_shrink_cost_no_more(hub, node, remote):
    noise = np.frombuffer(os.urandom(5 * MIB), np.float16)
    repo = add(hub, files := models.checkpoint({"noise": noise}))
    assert 1 < node.pull(repo, files) < 1.002


def test_values_that_are_not_aligned_shrink_too(hub, node, remote):
    tensors = {"odd": np.zeros(3, np.uint8), **trained(layers=1)}
    repo = add(hub, files := {WEIGHTS: models.safetensors_bytes(tensors, align=1)})
    assert node.pull(repo, files) < 0.72


def test_any_range_is_given_as_frames_and_only_if_asked(hub, server):
    repo = add(hub, files := models.checkpoint(trained()))
    data = files[WEIGHTS]
    for start, end in [(0, 1), (1001, 300_002), (777_777, 4 * MIB), (len(data) - 3, len(data))]:
        reply = ask(server, repo, start, end, {FRAMES_HEADER: "all"})
        assert reply.status == 200
        assert reply.headers[FRAMES_HEADER] == f"bytes {start}-{end - 1}/{len(data)}"
        assert _codec.decode(reply.data, end - start, None) == data[start:end]
        for headers in ({}, {FRAMES_HEADER: "unheard-of"}, {FRAMES_HEADER: "deltas"}):
            reply = ask(server, repo, start, end, headers | {BASES_HEADER: "1:x :: \xff"})
            assert (reply.status, reply.data) == (206, data[start:end])


def test_a_server_that_knows_no_frames_sends_raw_bytes(hub, server, tmp_path, remote):
    repo = add(hub, files := models.checkpoint(trained()))
    forgets = f'proxy_http_version 1.1; proxy_set_header {FRAMES_HEADER} "";'
    with ProxyNginx(tmp_path / "nginx", server.url, forgets) as nginx, Proxy(nginx) as link:
        assert Node(tmp_path / "node", link).pull(repo, files) > 1


@pytest.mark.parametrize("mode", ["drop", "flip"])
def test_frames_that_are_cut_or_damaged_give_no_wrong_byte(hub, node, remote, mode, recwarn):
    repo = add(hub, files := models.checkpoint(trained()))
    node.link.mode, node.link.after = mode, MIB
    node.pull(repo, files)
    assert bool(recwarn) == (mode == "flip")


def test_a_piece_that_many_ask_for_is_encoded_once(hub, tmp_path):
    prelude = (
        "from preheat import _codec; import os; encode = _codec.encode_frame\n"
        "_codec.encode_frame = lambda *a, **k: (os.write(1, b'<frame>'), encode(*a, **k))[1]\n"
    )
    repo = add(hub, models.checkpoint({"w": np.arange(MIB, dtype=np.uint16)}))
    with PreheatServer(tmp_path / "server", prelude=prelude) as server:
        replies = together(
            lambda _: ask(server, repo, 1000, MIB, {FRAMES_HEADER: "all"}).data, range(6)
        )
        assert len(set(replies)) == 1
        assert server.log.count("<frame>") == 4


# Only while it is faster


def run_link(pace, size, rate, coding_rate, ratio):
    """The share of `size` bytes that were coded. The slower of link and codec sets the pace."""
    coded, follows_coded = 0, False
    for _ in range(size // (4 * MIB)):
        codes = pace.choose(4 * MIB)
        sent = int(4 * MIB * (ratio if codes else 1))
        if codes:
            pace.record_coded(4 * MIB, sent, max(sent / rate, 4 * MIB / coding_rate))
        else:  # among coded ones, it waits for the processor
            wait = follows_coded * 4 * MIB / coding_rate
            pace.record_raw(4 * MIB, sent / rate + wait, beside_coded=follows_coded)
        follows_coded = codes
        coded += codes * 4 * MIB
    return coded / size


@pytest.mark.parametrize(
    ("rate", "ratio", "pays"),
    [(25e6, 0.67, True), (300e6, 0.67, True), (3e9, 0.67, False), (300e6, 0.02, True)],
)
def test_coding_goes_on_only_while_it_is_faster(rate, ratio, pays):
    assert run_link(CodingPace(), 2 << 30, rate, 700e6, ratio) == pytest.approx(int(pays), abs=0.05)


def test_a_stretch_in_which_nothing_was_timed_is_soon_tried_again():
    pace = CodingPace()
    while pace.codes:
        pace.record_coded(4 * MIB, 3 * MIB, 0.01)
    while not pace.codes:
        pace.record_raw(4 * MIB, 1, beside_coded=True)
    assert run_link(pace, 2 << 30, 3e9, 700e6, 0.67) < 0.05


def test_coding_comes_back_when_the_link_slows():
    run_link(pace := CodingPace(), 1 << 30, 3e9, 700e6, 0.67)
    assert run_link(pace, 2 << 30, 25e6, 700e6, 0.67) > 0.9


def test_a_raw_trial_among_deltas_does_not_make_a_thin_link_look_fast(monkeypatch):
    now, pace, running, size = [0.0], CodingPace(), set(), 2 << 20
    monkeypatch.setattr(frames, "time", SimpleNamespace(monotonic=lambda: now[0]))
    for _ in range(15):
        frames.RequestCoding(0, size, running, pace).offer([], None, compresses=True)
    raw = frames.RequestCoding(0, size, running, pace)
    now[0] += size / 25e6
    raw.ended()
    assert pace.codes


def test_trials_of_the_other_way_leave_no_gap(hub, node, remote, monkeypatch):
    monkeypatch.setattr("preheat._origins.frames.CodingPace", lambda *_: CodingPace(1))
    monkeypatch.setattr("preheat._origins.frames.TRIAL_SIZE", 600_001)
    repo = add(hub, files := models.checkpoint(trained(layers=16)))
    assert 0.7 < node.pull(repo, files) < 1.01


# Deltas


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_step_of_training_costs_3_percent(hub, server, node, is_cached):
    repo = started(hub, node, tensors := trained())
    source, files = commit(hub, repo, stepped(tensors))
    if is_cached:
        warm(server, source, files)
    before = server.metric("preheat_coded_bytes_total", coding="delta")
    assert node.pull(source, files) < 0.03
    assert server.metric("preheat_coded_bytes_total", coding="delta") > before + 5e6


def test_versions_may_be_skipped_and_resharded(hub, server, node):
    repo = started(hub, node, tensors := trained(layers=2))
    for _ in range(10):  # more than a server looks into unless it is told where
        warm(server, *commit(hub, repo, tensors := stepped(tensors, 0.001)))
    shuffled = dict(reversed(tensors.items()))
    assert node.pull(*commit(hub, repo, shuffled, shards=3)) < 0.03


def test_a_tensor_of_several_blocks_and_a_model_of_many_tensors(hub, node):
    tensors = trained(layers=30, width=64)
    tensors["large"] = np.concatenate([it.ravel() for it in trained(layers=7).values()])
    repo = started(hub, node, tensors)
    assert node.pull(*commit(hub, repo, stepped(tensors))) < 0.03


def test_a_fine_tune_is_sent_against_its_base(hub, node):
    tensors = trained(width=128)
    for other in (tensors, trained(width=128), trained(width=128)):
        started(hub, node, other)
    repo = add(hub, files := models.checkpoint(stepped(tensors)))
    assert node.pull(repo, files) < 0.04


def test_a_version_that_changes_no_weight_costs_half_a_percent(hub, server, node):
    repo = started(hub, node, tensors := trained())
    files = models.checkpoint(tensors) | {"config.json": b"{}"}
    assert node.pull(f"{repo}@{hub.add(repo, files)}", files) < 0.005
    assert node.pull(*commit(hub, repo, tensors, shards=2)) < 0.005


def test_members_send_each_other_deltas(hub, tmp_path):
    repo = add(hub, files := models.checkpoint(tensors := trained()))
    with swarm(tmp_path, hub, 2) as (first, second):
        assert pulled(first, repo) == pulled(second, repo) == files
        source, files = commit(hub, repo, stepped(tensors))
        assert pulled(first, source) == pulled(second, source) == files
        assert first.metric("preheat_coded_bytes_total", coding="delta") > 0.95 * size_of(files)
        assert first.metric("preheat_wire_bytes_total") < 0.03 * size_of(files)


def test_with_no_base_in_common_it_is_compressed(hub, node, remote):
    tensors = trained()
    repo = add(hub, models.checkpoint(tensors))
    preheat.Cache(node.cache.path, servers=[]).pull(repo)
    assert 0.6 < node.pull(*commit(hub, repo, stepped(tensors))) < 0.7


def spoil(cache, data):
    (path,) = {it.stat().st_ino: it for it in cache.rglob("*") if _holds(it, data)}.values()
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(len(data) - 1000)
        file.write(b"rotten")


def _holds(path, data):
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data


@pytest.mark.filterwarnings("ignore:.*was damaged or edited")
@pytest.mark.parametrize("side", ["node", "server"])
def test_a_damaged_base_costs_only_time(hub, server, node, side):
    repo = started(hub, node, tensors := trained())
    spoil(node.cache.path if side == "node" else server.cache, models.checkpoint(tensors)[WEIGHTS])
    source, files = commit(hub, repo, stepped(tensors))
    warm(server, source, files)
    hub.reset()
    assert node.pull(source, files) < 0.1  # a warning of the server would fail the test
    assert not hub.sent(".safetensors")


def test_a_base_that_is_removed_meanwhile_is_done_without(hub, server, node):
    base = started(hub, node, tensors := trained(width=192))
    repo = add(hub, files := models.checkpoint(stepped(tensors)))
    node.cache.load(repo, framework="numpy", layers=0)
    node.cache.remove(base)
    assert node.pull(repo, files) > 0.7


def test_a_delta_tells_nothing_of_a_model_that_the_client_may_not_read(hub, serve):
    tensors = {"w": trained(layers=1)["lm_head.weight"]}
    hub.add("secret/base", old := models.checkpoint(tensors))
    hub.add("open/tuned", new := models.checkpoint(stepped(tensors)))
    server = serve("--public", "hf://open/*", PREHEAT_TOKEN="word")
    for repo in ("secret/base", "open/tuned"):
        ask(server, repo, 0, MIB, {}, token="word")
    snapshot = server.get("/v1/snapshot", fields={"source": "hf://secret/base"}, token="word")
    start, end = len(old[WEIGHTS]) - tensors["w"].nbytes, len(new[WEIGHTS])
    digest = base64.b64encode(blake3(tensors["w"].tobytes()).digest()).decode()
    plain = {FRAMES_HEADER: "all", KEYS_HEADER: snapshot.json()["snapshot"]["files"][0]["key"]}
    named = plain | {BASES_HEADER: f"{start}:{digest}"}
    assert _codec.is_delta(ask(server, "open/tuned", start, end, named, token="word").data)
    replies = [ask(server, "open/tuned", start, end, it).data for it in (named, plain)]
    assert replies[0] == replies[1]
    assert not _codec.is_delta(replies[0])


@pytest.mark.real_hub
def test_a_real_fine_tune_and_a_merged_lora(real_model, serve, tmp_path, remote, monkeypatch):
    base, tuned = (
        {WEIGHTS: (real_model(f"HuggingFaceTB/SmolLM2-135M{it}") / WEIGHTS).read_bytes()}
        for it in ("", "-Instruct")
    )
    lora = models.checkpoint(with_lora(models.reference(tuned)))
    with Hub() as hub, Proxy(serve(HF_ENDPOINT=hub.url)) as link:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr("preheat._origins.pace._QUICK", float("inf"))  # a slow link
        node = Node(tmp_path / "node", link)
        shares = [node.pull(add(hub, files), files) for files in (base, tuned, lora)]
    assert shares[0] < 0.7
    assert shares[1] < 0.55
    assert shares[2] < 0.07
