"""Pushing to Preheat servers."""

import base64
import hashlib
import json
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from blake3 import blake3

import preheat
from preheat._cache.files.pushing.sending import ServerPush
from preheat._cache.servers import Servers, fleet, stamps
from preheat._errors import TransientError
from preheat._http import connections
from preheat._origins import parse_source
from preheat._origins.push_messages import BLOCK_HEAD, MAX_STAMP
from preheat._store import KeyedStore
from tests.conftest import set_env
from tests.push.helpers import WRITE_TOKEN, listed, new_node, pulled, version
from tests.support import models
from tests.support.models import assert_same

MIB = 1 << 20


def noise(count=4):
    return {f"layers.{n}.w": np.frombuffer(os.urandom(4 * MIB), np.uint8) for n in range(count)}


def use(monkeypatch, *servers):
    urls = ",".join(server.url for server in servers)
    set_env(monkeypatch, {"PREHEAT_SERVERS": urls, "PREHEAT_WRITE_TOKEN": WRITE_TOKEN})


def test_it_needs_the_write_token(name, tmp_path, monkeypatch):
    folder = version(tmp_path)
    monkeypatch.setenv("PREHEAT_WRITE_TOKEN", "wrong")
    with pytest.raises(preheat.AccessError, match="PREHEAT_WRITE_TOKEN"):
        preheat.push(folder, name)
    monkeypatch.delenv("PREHEAT_WRITE_TOKEN")
    with pytest.raises(preheat.AccessError, match="PREHEAT_WRITE_TOKEN"):
        preheat.push(folder, name)
    set_env(monkeypatch, {"PREHEAT_WRITE_TOKEN": WRITE_TOKEN, "PREHEAT_SERVERS": ""})
    with pytest.raises(preheat.OriginError, match="PREHEAT_SERVERS"):
        preheat.push(folder, name)


def test_stock_clients_get_the_newest_and_tags(server, name, tmp_path):
    folders = [version(tmp_path), version(tmp_path)]
    preheat.push(folders[0], name, tag="v1")
    preheat.push(folders[1], name)
    shard = "model-00001-of-00002.safetensors"
    for folder, branch in zip(folders, ("v1", "main"), strict=True):
        reply = server.get(f"/{name.partition('://')[2]}/resolve/{branch}/{shard}")
        assert reply.data == (folder / shard).read_bytes()
        assert hashlib.sha256(reply.data).hexdigest() in reply.headers["ETag"]


def test_a_wait_ends_when_a_push_lands(server, name, tmp_path):
    def wait(after):
        return server.get("/v1/wait", fields={"source": name, "after": after})

    assert wait("").status == 404
    first = preheat.push(version(tmp_path), name).rpartition("@")[2]
    assert wait("").json()["snapshot"]["revision"] == first

    def next_revision():
        while (reply := wait(first)).status == 202:
            pass
        return reply.json()["snapshot"]["revision"]

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(next_revision)
        second = preheat.push(version(tmp_path), name)
        assert second.endswith(waiting.result())


def test_the_pusher_keeps_one_revision_and_spares_the_users(name, tmp_path):
    cache = preheat.Cache()
    users = preheat.push(version(tmp_path), name)
    cache.pull(name)
    last = [preheat.push(version(tmp_path), name) for _ in range(3)][-1]
    assert {f"{name}@{model.revision}" for model in cache.list()} == {users, last}
    assert all(result.ok for result in cache.verify())


def test_a_pusher_that_shares_the_servers_cache_removes_nothing(server, name, tmp_path):
    folders = [version(tmp_path) for _ in range(3)]
    pins = [preheat.Cache(server.cache).push(folder, name) for folder in folders]
    assert [pulled(pin) for pin in pins] == [models.read(folder) for folder in folders]


def test_a_client_of_the_servers_cache_does_not_undo_a_push(server, name, tmp_path, monkeypatch):
    def overtaken(*arguments, **options):
        monkeypatch.setattr(Servers, "resolve", real)
        resolved = real(*arguments, **options)
        pins.append(preheat.push(version(tmp_path), name))
        return resolved

    pins, real = [preheat.push(version(tmp_path), name)], Servers.resolve
    monkeypatch.setattr(Servers, "resolve", overtaken)
    preheat.Cache(server.cache).open(name, "numpy").close()
    assert listed(name) == pins[::-1]


def test_other_pushes_may_remove_its_files_and_bring_them_back(name, tmp_path, monkeypatch):
    def overtaken(self, method, route, *arguments, **query):
        if route != "models":
            return real(self, method, route, *arguments, **query)
        monkeypatch.setattr(ServerPush, "_ask", real)
        preheat.push(folder, name)
        preheat.push(version(tmp_path), name, keep=1)
        with pytest.raises(preheat.UsageError, match="has not been uploaded") as refusal:
            real(self, method, route, *arguments, **query)
        preheat.push(folder, name)
        raise refusal.value

    folder, real = version(tmp_path), ServerPush._ask
    monkeypatch.setattr(ServerPush, "_ask", overtaken)
    assert preheat.push(folder, name, tag="v1") == listed(name)[0]
    assert pulled(f"{name}@v1") == models.read(folder)


def test_a_push_goes_on_after_a_cut_and_through_a_restart(serve, tmp_path, run, monkeypatch):
    use(monkeypatch, server := serve(PREHEAT_WRITE_TOKEN=WRITE_TOKEN))
    folder = models.write(models.checkpoint(tensors := noise(6)), tmp_path / "m")
    real, dest = ServerPush._send, "preheat://team/m"

    def cut(self, file, blocks, bases):
        if blocks[0].offset > 16 * MIB:
            raise preheat.OriginError("The link is down.")
        real(self, file, blocks, bases)

    def restart(self, *arguments):
        monkeypatch.setattr(ServerPush, "_send", real)
        server.kill()
        server.start()
        real(self, *arguments)

    monkeypatch.setattr(ServerPush, "_send", cut)
    run("push", folder, dest, code=1)
    monkeypatch.setattr(ServerPush, "_send", restart)
    assert run("push", folder, dest, "--json").json["sent"] < 17 * MIB
    assert_same(new_node().load(dest, framework="numpy"), tensors)


def test_a_base_that_is_damaged_on_either_side_costs_only_time(server, name):
    tensors = {"w": np.random.default_rng().random(100_000)}
    for cache in (preheat.Cache().path, server.cache):
        preheat.push(tensors, name)
        [data] = [p for p in cache.glob("files/*.data") if tensors["w"].tobytes() in p.read_bytes()]
        with data.open("r+b") as file:
            file.seek(500_000)
            file.write(b"damage")
        tensors["w"][0] += 1
        preheat.push(tensors, name, keep=1)
        assert_same(new_node().load(name, framework="numpy"), tensors)


def test_a_name_has_one_home_among_several(serve, tmp_path, monkeypatch):
    servers = [serve(wait=False, PREHEAT_WRITE_TOKEN=WRITE_TOKEN) for _ in range(2)]
    home, other = (server.ready() for server in servers)
    names = [f"preheat://team/m{number}" for number in range(6)]
    use(monkeypatch, home)
    for name in names:
        preheat.push({"w": np.zeros(3)}, name)
    use(monkeypatch, other, home)
    for name in names:  # whichever ranks first for it
        new = preheat.push({"w": np.ones(3)}, name)
        assert listed(name)[0] == new
        assert other.get("/v1/revisions", fields={"source": name}).status == 404

    use(monkeypatch, other)  # as for stock clients, who ask only one server
    preheat.push({"w": np.full(3, 2)}, names[0])
    use(monkeypatch, other, home)
    assert new_node().load(names[0], framework="numpy")["w"][0] == 2
    both = preheat.push(folder := version(tmp_path), names[0])
    for server in servers:
        reply = server.get("/v1/snapshot", fields={"source": names[0]})
        assert both.endswith(reply.json()["snapshot"]["revision"])

    # Whichever is asked first, the later push wins. A clock counts only if nothing else can tell.
    for name, (early, late) in zip(names[2:4], (servers, servers[::-1]), strict=True):
        pins = []
        for value, (reached, ahead) in enumerate([([early], 3600), (servers, 0), ([late], 7200)]):
            use(monkeypatch, *reached)
            with monkeypatch.context() as patch:
                now = time.time_ns() + ahead * 10**9
                patch.setattr(stamps, "time", SimpleNamespace(time_ns=lambda now=now: now))
                pins.append(new_node().push({"w": np.full(3, value)}, name, tag="best"))
            use(monkeypatch, *servers)
            for source in (name, f"{name}@best"):
                assert new_node().load(source, framework="numpy")["w"][0] == value
            assert listed(name)[0] == pins[-1]
        assert set(pins) <= set(listed(name))

    use(monkeypatch, other)
    preheat.push(noise(1), "preheat://team/others")
    use(monkeypatch, home, other)
    with new_node().open("preheat://team/others", framework="numpy") as model:
        other.kill()
        # Not the `NotFoundError` of the one that is left.
        with pytest.raises(preheat.OriginError), warnings.catch_warnings(action="ignore"):
            model.load()
    preheat.push(folder, names[1])
    for name in (names[0], "preheat://team/new"):
        with pytest.raises(preheat.OriginError, match="does not answer"):
            preheat.push(folder, name)
    with pytest.raises(preheat.OriginError, match=f"{other.port} does not answer"):
        new_node().load("preheat://team/new")


def test_no_clock_keeps_a_name_from_being_pushed_again(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stamps, "time", SimpleNamespace(time_ns=lambda: 1000 * MAX_STAMP))
        new_node().push({"w": np.zeros(3)}, name)
    for value in (1, 2):
        new_node().push({"w": np.full(3, value)}, name)
        assert new_node().load(name, framework="numpy")["w"][0] == value


def test_a_push_from_the_future_gives_way_to_those_made_since_it_was_seen(monkeypatch):
    def current_after(now, stamp, revision):
        monkeypatch.setattr(stamps, "time", SimpleNamespace(time_ns=lambda: 1000 * now))
        seen.note(source, stamps.SeenPush(stamp, 40 * revision))
        return seen.last(source).revision[0]

    seen = stamps.SeenPushes(KeyedStore(preheat.MemoryStore()), SimpleNamespace(key=b"group"))
    source, far = parse_source("preheat://team/policy"), 10**9
    assert current_after(100, far, "a") == "a"
    assert current_after(110, 90, "b") == "a"  # a member that missed it
    assert current_after(120, far + 1, "c") == "c"
    assert current_after(130, far, "a") == "c"
    assert current_after(140, far + 1, "c") == "c"
    assert current_after(150, 135, "d") == "d"  # its home is gone, and no one else knows of it
    assert current_after(160, 130, "e") == "d"


def test_a_full_server_says_so_and_keeps_what_it_has(serve, monkeypatch):
    use(monkeypatch, serve(PREHEAT_WRITE_TOKEN=WRITE_TOKEN, PREHEAT_MAX_SIZE="11MB"))
    dest = "preheat://team/m"
    for _ in range(4):
        preheat.push(noise(1), dest, keep=1)
    preheat.push(tensors := noise(1), dest)
    with pytest.raises(preheat.NoSpaceError):
        preheat.push(noise(1), dest)
    assert_same(new_node().load(dest, framework="numpy"), tensors)


class RawPush:
    """The routes, by hand."""

    def __init__(self, server, name, data, *, sha256_of=None):
        self.server, self.name, self.data = server, name, data
        self.sha256 = hashlib.sha256(sha256_of or data).hexdigest()

    def ask(self, method, route, **options):
        return self.server.request(method, f"/v1/{route}", token=WRITE_TOKEN, **options)

    def offer(self, **changes):
        digest = base64.b64encode(blake3(self.data).digest()).decode()
        manifest = {"version": 1, "size": len(self.data), "header_size": 0, "sha256": self.sha256}
        manifest |= {"blocks": [[0, len(self.data), digest, 2]], **changes}
        body = json.dumps({"manifest": manifest, "header": ""})
        return self.ask("PUT", f"offers?source={self.name}&path=model.bin", body=body)

    def send(self, data, offset=0, is_coded=False):
        body = BLOCK_HEAD.pack(offset, len(data), is_coded) + data
        return self.ask("PUT", f"blocks?sha256={self.sha256}", body=body)

    def publish(self, **more):
        files = [{"path": "model.bin", "size": len(self.data), "sha256": self.sha256}]
        return self.ask("POST", "models", json={"source": self.name, "files": files, **more})


def test_the_server_checks_every_block_and_the_whole(server, name):
    push = RawPush(server, name, data := os.urandom(5000))
    assert push.send(data).status == 412
    assert push.offer(size=6000).status == push.offer(sha256="").status == 422
    assert push.offer().json() == {"wanted": [[0, []]]}
    for wrong in (push.send(data[::-1]), push.send(data, 1), push.send(data, is_coded=True)):
        assert wrong.status == 422
    assert push.publish().status == 400
    assert push.send(data).json() == {"wanted": []}
    assert push.publish(tag="main").status == push.publish(keep=0).status == 400
    assert push.publish().status == 201

    # Neither other bytes nor another size under its hash may touch a file that is published.
    for other in (data[::-1], data[:100]):
        assert RawPush(server, name, other, sha256_of=data).offer().status == 422
    assert RawPush(server, name, data[:100], sha256_of=data).publish().status == 400
    liar = RawPush(server, name, os.urandom(5000), sha256_of=b"other bytes")
    assert (liar.offer().status, liar.send(liar.data).status) == (200, 200)
    assert liar.publish().status == 422
    assert pulled(name) == {"model.bin": data}
    assert server.request("PUT", f"/v1/blocks?sha256={push.sha256}", body=b"").status == 401


@pytest.mark.parametrize("route", ["healthz", "revisions"])
def test_a_push_outlasts_the_loss_of_its_first_question(route, name, tmp_path, monkeypatch):
    exchange, lost = connections.exchange, []

    def lossy(method, url, *arguments, **options):
        if route in url and not lost:
            lost.append(url)
            raise TransientError("No route to the host.")
        if url.endswith("/healthz"):
            time.sleep(2 * fleet._RECHECK)  # the server is far away
        return exchange(method, url, *arguments, **options)

    monkeypatch.setattr(connections, "exchange", lossy)
    assert [new_node().push(version(tmp_path), name)] == listed(name)
    assert lost
