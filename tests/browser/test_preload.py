"""The module against the stand-in hub, which can misbehave as a Preheat server will not."""

import json

import pytest

from tests.browser.site import (
    INSECURE_HOST,
    REPO,
    SHARD,
    Failure,
    both_backends,
    model,
    without_hashes,
)
from tests.support import faults

SECOND = "params_shard_1.bin"


@pytest.fixture
def files(hub):
    files = model()
    hub.add(REPO, files)
    return files


@both_backends
def test_webllm_uses_what_was_preloaded(site, hub, files):
    hub.page_size = 2
    size = sum(len(data) for name, data in files.items() if name != "tensor-cache.json")
    assert not site.webllm_has()
    result = site("preload", {"model": f"{hub.url}/{REPO}"})
    assert result == {
        "url": site.folder(),
        "size": size,
        "fetched": size,
        "missing": [],
        "unchecked": [],
    }
    assert site.page.evaluate("updates.at(-1)") == {"loaded": size, "total": size, "fetched": size}
    assert site.holds(files)
    assert site("preload", REPO)["fetched"] == site("preload", REPO, verify=True)["fetched"] == 0
    assert hub.sent(".bin") == 3 * SHARD


def test_shards_come_in_parallel(site, hub):
    hub.add(REPO, model(shards=8, size=1000))
    hub.fail(faults.stall(10), path="*.bin", times=None)
    site.start("preload", REPO, concurrency=5)
    site.page.wait_for_function("updates.at(-1)?.fetched === 50")
    assert sum(request.path.endswith(".bin") for request in hub.requests) == 5


def test_callers_of_one_model_take_turns(site, hub, files):
    twice = """async (name) => {
        const {preload} = await import("/preheat.js");
        await Promise.all([preload(name), preload(name)]);
    }"""
    site.page.evaluate(twice, REPO)
    assert hub.sent(".bin") == 3 * SHARD


def test_verify_finds_later_damage(site, files):
    site("preload", REPO)
    damage = """async (url) => {
        const cache = await caches.open("webllm/model");
        const good = await cache.match(url);
        await cache.put(url, new Response((await good.bytes()).reverse(), good));
    }"""
    site.page.evaluate(damage, site.folder() + SECOND)
    assert site("preload", REPO, verify=True)["fetched"] == SHARD
    assert site.holds(files)


def test_an_old_index_serves_a_new_webllm(site, hub):
    files = model(manifest="ndarray-cache.json")
    hub.add(REPO, files)
    site("preload", REPO)
    assert site.holds(files | {"tensor-cache.json": files["ndarray-cache.json"]})


def test_a_revision_and_a_folder(site, hub):
    hub.add(REPO, {f"q4/{name}": data for name, data in model().items()}, branch="v2")
    result = site("preload", f"{hub.url}/{REPO}/resolve/v2/q4")
    assert (result["url"], result["missing"]) == (f"{hub.url}/{REPO}/resolve/v2/q4/", [])


@pytest.mark.parametrize(
    ("fault", "copies"),
    [
        (faults.drop(), 1),
        (faults.status(503, body=b""), 1),
        (faults.flip(), 2),
        (faults.page(padded=True), 2),
    ],
    ids=["cut", "503", "wrong byte", "error page"],
)
def test_a_fault_is_retried(site, hub, files, fault, copies):
    rule = hub.fail(fault, path=SECOND)
    result = site("preload", REPO)
    assert rule.hits == 1
    assert site.holds(files)
    assert result["fetched"] == result["size"] + (copies - 1) * SHARD


def test_a_reply_that_breaks_after_its_last_byte_is_not_asked_for_again(site, hub, files):
    site.page.evaluate(
        """(name) => {
        const plain = fetch;
        window.fetch = async (url, request) => {
            const response = await plain(url, request);
            if (!url.endsWith(name) || !response.ok) return response;
            const chunks = [await response.bytes()];
            const pull = (body) => chunks.length ? body.enqueue(chunks.pop()) : body.error(Error());
            return new Response(new ReadableStream({pull}, {highWaterMark: 0}));
        };
    }""",
        SECOND,
    )
    site("preload", REPO)
    assert sum(request.file == SECOND for request in hub.requests) == 1
    assert site.holds(files)


def test_a_silent_server_is_asked_again(site, hub, files):
    rule = hub.fail(faults.stall(), path=SECOND)
    site("preload", REPO, timeout=1000)
    assert rule.hits == 1
    assert site.holds(files)


def test_a_resume_that_is_answered_whole_starts_again(site, hub, files):
    hub.fail(faults.combine(faults.flip(), faults.stall(SHARD - 1)), path=SECOND)
    hub.fail(faults.ignore_range(), path=SECOND, after=1)
    site.start("preload", REPO)
    site.wait_for_progress(3 * SHARD - 1)
    hub.down()
    hub.up()
    site.finish()
    asked = [request.range for request in hub.requests if request.file == SECOND]
    assert len(asked) == 2
    assert asked[1][0] > SHARD // 2
    assert site.holds(files)


@pytest.mark.parametrize("name", [SECOND, "tokenizer.json", "tensor-cache.json"])
def test_a_file_that_is_always_wrong_is_never_stored(site, hub, files, name):
    hub.fail(faults.flip(), path=name, times=None)
    with pytest.raises(Failure, match=f"corrupt: .*{name} failed its check 3 times"):
        site("preload", REPO)
    assert not any(held["complete"] or name in held["files"] for held in site("list"))


@pytest.mark.parametrize("size", [0, 55, 56, 64, (4 << 20) + 119])
def test_md5_is_the_check_where_the_server_has_no_hash(site, hub, size):
    hub.add(REPO, model(shards=2, size=size))
    hub.fail(without_hashes, path="/api/*", times=None)
    hub.fail(faults.flip(), path=SECOND)
    result = site("preload", REPO)
    assert hub.sent(SECOND) == 2 * size
    assert result["unchecked"] == ["mlc-chat-config.json", "tokenizer.json"]


@both_backends
def test_a_bad_shard_that_webllm_cached_is_replaced(site, hub, files):
    hub.fail(faults.flip(), path=SECOND)
    assert not site.webllm_reads(files)
    assert site.webllm_has()
    hub.fail(faults.status(500), path=SECOND)
    with pytest.raises(Failure, match="network"):
        site("preload", REPO, retries=0)
    assert not site.webllm_has()
    assert site("preload", REPO)["fetched"] == SHARD
    assert site.holds(files)


@both_backends
def test_a_cancelled_download_resumes_in_a_new_page(site, hub):
    hub.add(REPO, files := model(shards=1))
    hub.fail(faults.stall(SHARD // 2), path="*.bin")
    site.start("preload", REPO, concurrency=1)
    site.wait_for_progress(SHARD // 2)
    site.page.evaluate("stopper.abort()")
    with pytest.raises(Failure, match="AbortError"):
        site.finish()
    assert site("list") == [{"url": site.folder(), "complete": False, "size": None, "files": []}]
    site.page.reload()
    site("preload", REPO)
    assert hub.sent(".bin") == SHARD
    assert site.holds(files)


def test_a_closed_page_keeps_most_of_a_slow_shard(site, hub):
    hub.add(REPO, files := model(shards=1))
    hub.rate = SHARD / 60
    site.start("preload", REPO)
    site.page.evaluate("""async () => {
        while (!(await (await caches.open("preheat/parts")).keys()).length) {}
    }""")
    site.page.reload()
    hub.rate = None
    site("preload", REPO)
    assert [request.range for request in hub.requests if request.path.endswith(".bin")][-1][0] > 0
    assert site.holds(files)
    assert site.page.evaluate("caches.open('preheat/parts').then((cache) => cache.keys())") == []


@pytest.mark.parametrize("hashes", [True, False])
def test_two_versions_are_never_mixed(site, hub, hashes):
    if not hashes:
        hub.fail(without_hashes, path="/api/*", times=None)
    hub.add(REPO, old := model(shards=4, md5=False))
    site("preload", REPO)
    hub.add(REPO, new := model(seed=1, md5=False))
    hub.fail(faults.status(500), path=SECOND)
    with pytest.raises(Failure, match=r"network: .*500"):
        site("preload", REPO, retries=0, concurrency=1)
    assert site.holds(old)
    # The branch moves again in mid-download.
    hub.fail(faults.call(lambda: hub.add(REPO, model(seed=2))), path=SECOND)
    site("preload", REPO, concurrency=1)
    assert site.holds(new)
    assert site("list")[0]["files"] == sorted(new)


@both_backends
def test_the_old_version_stays_until_the_new_one_is_whole(site, hub, files):
    site("preload", REPO)
    hub.add(REPO, new := model(seed=1))
    hub.fail(faults.status(500), path=SECOND)
    with pytest.raises(Failure, match=r"network: .*500"):
        site("preload", REPO, retries=0, concurrency=1)
    assert site.holds(files)
    assert site.add_files({SECOND: new[SECOND]})["missing"]
    assert site.holds(files)
    hub.reset()
    site("preload", REPO)
    assert hub.sent(".bin") == SHARD
    assert site.holds(new)


def test_an_update_that_does_not_fit_beside_the_old_version_keeps_that(site, hub):
    hub.add(REPO, old := model(size=1_000_000))
    site("preload", REPO)
    hub.add(REPO, new := model(seed=1, size=1_000_000))
    site.set_quota(4_500_000)
    with pytest.raises(Failure, match=r"quota: .*old version is kept"):
        site("preload", REPO, concurrency=1)
    assert site.holds(old)
    site("remove", REPO)
    assert site("list") == []
    site.set_quota(None)
    site("preload", REPO)
    assert site.holds(new)


def test_a_swap_that_is_cut_at_any_step_is_finished_with_no_server(site, hub):
    cut = """(steps) => {
        window.plain ??= {put: Cache.prototype.put, delete: Cache.prototype.delete};
        let isWhole = false;
        for (const [name, method] of Object.entries(plain)) {
            Cache.prototype[name] = async function (key, ...rest) {
                if (isWhole && steps-- === 0) throw new DOMException("The tab was closed");
                isWhole ||= name === "put" && key.endsWith("tensor-cache.json");
                return method.call(this, key, ...rest);
            };
        }
    }"""
    hub.add(REPO, model(shards=2, size=100))
    site("preload", REPO)
    site.webllm_has()
    for steps in range(100):
        hub.add(REPO, new := model(seed=steps + 1, shards=2, size=100))
        site.page.evaluate(cut, steps)
        try:
            site("preload", REPO)
            break
        except Failure:
            assert not site.webllm_has() or site.holds(new) or steps == 0
        hub.down()
        site("preload", REPO)
        assert site.holds(new)
        hub.up()
    assert 8 < steps < 99


def test_with_the_server_down_only_a_cached_model_passes(site, hub, files):
    site("preload", REPO)
    hub.down()
    assert site("preload", REPO)["fetched"] == 0
    with pytest.raises(Failure, match=r"network: .*the server is up"):
        site("preload", "org/other", retries=1)


@both_backends
def test_a_full_quota_is_named_and_loses_nothing(site, hub):
    hub.add(REPO, files := model(shards=6, size=1_000_000))
    site.set_quota(4_500_000)
    with pytest.raises(Failure, match=r"quota: .*quota is full.*takes 6\.0 MB.*Remove another"):
        site("preload", REPO, concurrency=1)
    assert not site.webllm_has()
    site.set_quota(None)
    assert site("preload", REPO)["fetched"] < 5_100_000
    assert site.holds(files)


def test_bad_input_is_named(site, hub, files):
    def index(**change):
        listing = json.loads(files["tensor-cache.json"])
        listing["records"][0] |= change
        return files | {"tensor-cache.json": json.dumps(listing).encode()}

    hub.add("org/plain", {"config.json": b"{}"})
    hub.add("org/elsewhere", index(dataPath="../other/x.bin"))
    hub.add("org/short", index(nbytes=5))
    hub.add("org/text", index(nbytes=str(SHARD)))
    hub.add("org/lacking", index(dataPath="gone.bin"))
    hub.add("org/private", files, private="secret")
    for target, options, message in [
        (None, {}, "usage: Expected a model"),
        ("hf://org/name", {}, "usage: Expected a model"),
        (REPO, {"cacheBackend": "opfs"}, 'usage: cacheBackend is "cache" or "indexeddb"'),
        (REPO, {"concurrency": 0}, "usage: concurrency"),
        ("org/plain", {}, "not-found: There is no MLC model"),
        ("org/elsewhere", {}, "corrupt: .*not a file beside it"),
        ("org/short", {}, "corrupt: .*says 5"),
        ("org/text", {}, "corrupt: .*no valid nbytes"),
        ("org/lacking", {}, "not-found: .*has no gone.bin"),
        ("org/private", {}, "denied: .*401"),
    ]:
        with pytest.raises(Failure, match=message):
            site("preload", target, **options)
    assert site("list") == []


def test_an_insecure_page_is_told_what_to_do(site, hub):
    site.server = hub.url.replace("127.0.0.1", INSECURE_HOST)
    site.page.goto(f"{site.server}/page")
    with pytest.raises(Failure, match=r"usage: .*over https, or from localhost"):
        site("preload", REPO)
