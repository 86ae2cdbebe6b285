"""Members share out pieces. They are real processes, and bytes are counted at each and the hub."""

import signal
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

import preheat
from tests.server.helpers import (
    MIB,
    PATIENT,
    add,
    llama,
    open_stream,
    serve,
    size_of,
    together,
    until,
)
from tests.server.proxy import Proxy
from tests.server.test_fleet import with_peers
from tests.support import faults, models, tools
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer

__all__ = ["serve"]

WRITE_TOKEN = "a-write-token"
FULL_DISK = """
import errno, preheat._system.disk as disk
write_at, room = disk.write_at, [3 << 20]
def write_until_full(fd, data, offset):
    room[0] -= len(data)
    if room[0] < 0:
        raise OSError(errno.ENOSPC, "No space left on device")
    write_at(fd, data, offset)
disk.write_at = write_until_full
"""


@contextmanager
def swarm(folder, hub, count, *, last=(), through=lambda port: port, prelude=PATIENT):
    """Members that all list each other. The `last` has these further options, and the others reach
    it at the port that `through` gives for its own."""
    ports = [tools.free_port() for _ in range(count)]
    peers = ",".join(f"http://127.0.0.1:{port}" for port in [*ports[:-1], through(ports[-1])])
    with ExitStack() as stack:
        members = []
        for port in ports:
            options = {"flags": (), "env": {}, "prelude": ""} | dict(
                last if port == ports[-1] else ()
            )
            member = PreheatServer(
                folder / str(port),
                *("--peers", peers, *options["flags"]),
                env={"HF_ENDPOINT": hub.url, **options["env"]},
                prelude=prelude + options["prelude"],
                port=port,
                wait=False,
            )
            members.append(stack.enter_context(member))
        yield [member.ready() for member in members]
    for member in members:
        assert "Traceback" not in member.log, member.log


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder, last = tmp_path_factory.mktemp("swarm"), {"env": {"PREHEAT_WRITE_TOKEN": WRITE_TOKEN}}
    with Hub() as hub, swarm(folder, hub, 4, last=last) as members:
        yield hub, members


@pytest.fixture
def four(shared):
    """The hub, and four members. The tests' own process has no way to the hub."""
    hub, members = shared
    hub.reset()
    for member in members:
        member.before = 0, 0
        member.before = read(member), sent(member)
    yield shared
    hub.heal()
    hub.up()
    hub.link_rate = None


def read(member):
    """Bytes that it has read from the origin."""
    return member.metric("preheat_origin_bytes_total") - getattr(member, "before", (0, 0))[0]


def sent(member):
    return member.metric("preheat_served_bytes_total") - getattr(member, "before", (0, 0))[1]


def kept(member):
    return sum(it.stat().st_blocks * 512 for it in member.cache.glob("files/*.data"))


def client(member):
    """On the member's own machine, with the same cache."""
    return preheat.Cache(member.cache, servers=member.url)


def pulled(member, repo):
    return models.read(client(member).pull(repo))


def model(hub, **options):
    """24 MB, in pieces of about 1 MiB. No member has any of its files yet."""
    files = llama(layers=9, width=256, **options)
    # Files are kept by their hash, so whoever has an earlier model's config would offer this one.
    files["config.json"] += b" " * (1 + len(hub.repos))
    return add(hub, files), files, size_of(files)


def test_cold_members_read_the_origin_once_and_all_send(four):
    hub, members = four
    (repo, files, size), hub.link_rate = model(hub), 1.5e6  # until all have had time to join
    idle, before = members[3], [kept(it) for it in members]

    def pull(member):
        if member is idle:
            until(lambda: all(map(read, members[:3])))
            hub.link_rate = None
            return None
        if member is members[2]:
            until(lambda: hub.sent() > size / 32)  # it starts late
        return pulled(member, repo)

    assert together(pull, members)[:3] == [files] * 3
    assert size <= sum(map(read, members)) <= hub.sent() <= 1.05 * size
    assert all(read(it) and sent(it) for it in members[:3])
    assert sum(map(sent, members)) == pytest.approx(2 * size, rel=0.05), "none went to a client"
    grown = [(kept(it) - was) / size for it, was in zip(members, before, strict=True)]
    assert grown == pytest.approx([1, 1, 1, 0], abs=0.01)
    assert (read(idle), sent(idle)) == (0, 0)


def test_members_that_want_different_stages_keep_only_those(four):
    hub, members = four
    (repo, files, size), hub.link_rate = model(hub), 30e6
    want, before = models.reference(files), [kept(it) for it in members]
    stages = [range(4), range(4), range(4, 8), range(2, 6)]

    def load(number):
        got = client(members[number]).load(repo, layers=stages[number], framework="numpy")
        models.assert_same(got, models.layers_of(want, stages[number]))
        return sum(tensor.nbytes for tensor in got.values())

    sizes = together(load, range(4))
    assert [kept(it) - was for it, was in zip(members, before, strict=True)] == pytest.approx(
        sizes, rel=0.03
    )
    assert hub.sent() <= 1.1 * (sizes[0] + sizes[2]) < size


def test_with_the_origin_down_a_late_member_and_a_client_draw_on_all(four, tmp_path):
    hub, members = four
    repo, files, size = model(hub, shards=2)
    together(lambda it: pulled(it, repo), members[:2])
    hub.down()
    before = [sent(it) for it in members]
    late = client(members[2])
    want = models.layers_of(models.reference(files), [1])
    models.assert_same(late.load(repo, layers=1, framework="numpy"), want)
    assert {str(it.level) for it in late.verify(repo)} == {"file"}, "digests keep their level"
    with pytest.warns(preheat.PreheatWarning, match="Using the cached"):
        assert models.read(late.pull(repo)) == files
    given = [sent(it) - was for it, was in zip(members, before, strict=True)]
    assert min(given[:2]) > MIB
    assert sum(given) == pytest.approx(size, rel=0.02)

    before, was_kept = [sent(it) for it in members], kept(members[3])
    guest = preheat.Cache(tmp_path / "guest", servers=[it.url for it in members])
    assert models.read(guest.pull(repo)) == files
    given = [sent(it) - was for it, was in zip(members, before, strict=True)]
    assert min(given[:3]) > MIB
    assert (given[3], kept(members[3])) == (0, was_kept)


def test_stock_clients_gain_too(four):
    hub, members = four
    (repo, files, size), hub.link_rate = model(hub), 30e6
    got = together(lambda it: it.get(f"/{repo}/resolve/main/model.safetensors").data, members)
    assert got == [files["model.safetensors"]] * 4
    assert hub.sent() <= 1.05 * size
    from_peers = sum(it.metric("preheat_served_bytes_total", result="peer") for it in members)
    assert from_peers > 2 * size


def test_an_upload_spreads_like_any_model(four):
    _, (*members, owner) = four
    files, token = llama(layers=9, width=256), {"token": WRITE_TOKEN}
    staged = [
        owner.request("PUT", f"/v1/uploads?path={path}", body=data, **token).json()
        for path, data in files.items()
    ]
    body = {"source": "preheat://team/tuned", "files": staged}
    assert owner.request("POST", "/v1/models", json=body, **token).status < 300
    for member in members[:2]:
        cache = preheat.Cache(member.cache, servers=[member.url, owner.url])
        assert models.read(cache.pull("preheat://team/tuned")) == files
    assert sent(members[0]) > MIB
    assert sent(members[0]) + sent(owner) == pytest.approx(2 * size_of(files), rel=0.02)


def test_only_what_is_here_is_given_as_a_piece(four):
    hub, (member, *_) = four
    repo, files, _ = model(hub)
    source = f"hf://{repo}@{hub.repos[repo].revisions['main'].sha}"
    fields = {"source": source, "path": "model.safetensors", "cached": "1"}
    for route in ("snapshot", "manifest", "file"):
        assert member.get(f"/v1/{route}", fields=fields).status == 404
    assert not hub.requests
    client(member).load(repo, layers=0, framework="numpy")
    hub.reset()
    head = member.get("/v1/file", fields=fields, headers={"Range": "bytes=0-99"})
    assert head.data == files["model.safetensors"][:100]
    assert head.headers["X-Preheat-Blocks"].startswith("[[0,")
    assert member.get("/v1/file", fields=fields).status == 404
    assert not [request for request in hub.requests if request.file]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("notes", b"["),
        ("notes", b'{"tier": -1}'),
        ("notes", b'{"files": {"k": {"has": [[0, 1e99]]}}}'),
        ("fetches", b'{"files": {"absent": {"key": "k", "ranges": []}}}'),
        ("fetches", b'{"files": 3}'),
    ],
)
def test_bad_requests_are_refused(four, route, body):
    hub, (member, *_) = four
    commit = hub.add("org/small", {"config.json": b"{}"})
    reply = member.request("POST", f"/v1/{route}?source=hf://org/small@{commit}", body=body)
    assert (reply.status in (400, 412), list(reply.json())) == (True, ["error"])


def race(hub, members, strike=lambda: None):
    """The last member begins on a model, and then the others pull it. It is struck once they have
    had pieces from it. They get right bytes. Returns the model's size."""
    (repo, files, size), (*others, last) = model(hub), members
    hub.link_rate = 15e6
    for member in members:
        member.get("/v1/snapshot", fields={"source": f"hf://{repo}"})

    def direct():
        until(lambda: all(it.metric("preheat_transfers") for it in others))
        hub.release()
        until(lambda: sent(others[0]) + sent(others[1]) > MIB)
        strike()

    hub.hold_after(size // 2)  # or the last could have it all before the others begin
    with closing(open_stream(last, f"/{repo}/resolve/main/model.safetensors")):
        jobs = [*(lambda it=it: pulled(it, repo) for it in others), direct]
        assert together(lambda job: job(), jobs)[:-1] == [files] * len(others)
    return size


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
def test_a_lost_member_costs_only_what_it_alone_had(hub, tmp_path, number):
    with swarm(tmp_path, hub, 3, prelude=PATIENT * (number == signal.SIGKILL)) as members:
        size = race(hub, members, lambda: members[-1].process.send_signal(number))
        assert sum(map(read, members[:2])) <= 1.15 * size
        assert hub.sent() <= 1.6 * size


def test_the_share_of_a_slow_member_goes_to_the_others(hub, tmp_path):
    with swarm(tmp_path, hub, 3, last={"flags": ("--limit-rate", "700kB")}, prelude="") as members:
        size = race(hub, members)
        assert read(members[-1]) < size / 4
        assert sum(map(read, members[:2])) <= 1.15 * size


def test_a_member_with_a_full_disk_holds_no_one_up(hub, tmp_path):
    with swarm(tmp_path, hub, 3, last={"prelude": FULL_DISK}) as members:
        size = race(hub, members)
        assert sum(map(read, members[:2])) <= 1.05 * size


def test_a_piece_that_is_damaged_on_the_way_is_fetched_elsewhere(hub, tmp_path):
    with ExitStack() as stack:
        proxies = []

        def through(port):
            proxies.append(stack.enter_context(Proxy(SimpleNamespace(port=port))))
            return proxies[0].port

        first, second, liar = stack.enter_context(swarm(tmp_path, hub, 3, through=through))
        repo, files, size = model(hub)
        together(lambda it: pulled(it, repo), [second, liar])
        hub.reset()
        before, proxies[0].mode, proxies[0].after = sent(second), "flip", proxies[0].passed + MIB
        assert pulled(first, repo) == files
        assert hub.sent(".safetensors") == 0
        assert 0.6 * size < sent(second) - before <= size

        repo, files, size = model(hub)
        assert pulled(liar, repo) == files
        before = sent(liar)
        assert pulled(first, repo) == files
        assert sent(liar) == before, "it is left alone"
        assert "sent wrong bytes" in first.log


def test_when_a_hash_fails_only_the_wrong_blocks_are_fetched_again(hub, tmp_path):
    with swarm(tmp_path, hub, 3) as (first, second, liar):
        repo, files, size = model(hub)
        # The digests of a part prove nothing: the liar has, and vouches for, a wrong layer.
        rule = hub.fail(faults.flip(), path="*.safetensors", at=size // 2)
        client(liar).load(repo, layers=4, framework="numpy")
        assert rule.hits == 1
        hub.reset()
        assert pulled(first, repo) == files
        assert size * 0.8 < read(first) < 1.4 * size, "it compared a few blocks with the origin"
        assert f"wrong blocks from 127.0.0.1:{liar.port}" in first.log

        # This one has the first's proved digests to go by.
        hub.reset()
        assert pulled(second, repo) == files
        assert hub.sent(".safetensors") == 0
        before = sent(first) + sent(second)
        assert pulled(liar, repo) == files
        assert hub.sent(".safetensors") == 0
        assert sent(first) + sent(second) - before < 0.95 * size


def test_a_fault_of_the_origin_that_reached_all_is_mended_by_all(hub, tmp_path):
    (repo, files, size), hub.link_rate = model(hub), 30e6
    rule = hub.fail(faults.flip(), path="*.safetensors", at=size // 2)
    with swarm(tmp_path, hub, 3) as members:
        assert together(lambda it: pulled(it, repo), members) == [files] * 3
    assert rule.hits == 1
    # The search is random. At worst each member compares every block, and then reads it again.
    assert hub.sent() < (1.2 + 2 * len(members)) * size


def test_members_whose_lists_differ_all_finish(hub, tmp_path, serve):
    members = with_peers(serve, [[0, 1], [1, 2], [2, 0]])
    (repo, files, size), hub.link_rate = model(hub), 60e6
    assert together(lambda it: pulled(it, repo), members) == [files] * 3
    assert hub.sent() < 3 * size
