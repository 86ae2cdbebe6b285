import time

import numpy as np
import pytest

import preheat
from preheat._transfer import retry
from tests.support import faults, models
from tests.support.models import assert_same, layers_of
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, data_files, size_of, stack

TENSORS = stack(4, 5 * MB)
SIZE = size_of(TENSORS)
INSIDE = 12 * MB  # an offset in layer 2


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.005)
    monkeypatch.setattr(retry, "OUTAGE", 0.5)


def load(source=SOURCE, **options):
    return preheat.load(source, framework="numpy", **options)


ONCE = {
    "drop": faults.drop(),
    **{str(code): faults.status(code) for code in (416, 429, 500, 502, 503)},
    "html": faults.page("html"),
    "xml": faults.page("xml"),
    "padded page": faults.page("html", padded=True),
    "range ignored": faults.ignore_range(),
    "gzip": faults.gzip(),
}
ALWAYS = {
    "wider": faults.wider(),
    "shorter": faults.shorter(MB + 1),
    "range as 200": faults.range_as_200(),
    "chunked": faults.chunked(),
    "no length": faults.no_length(),
    "range ignored with gzip": faults.ignore_range(when_gzip=True),
}


@pytest.mark.parametrize("fault", ONCE)
@pytest.mark.parametrize("at", [0, INSIDE])
def test_one_bad_reply_costs_nothing_but_time(hub, fault, at):
    add(hub, TENSORS)
    rule = hub.fail(ONCE[fault], path=f"*{WEIGHTS}", at=at or None)
    # No whole-file hash covers a part, so only the reply's own checks stand in the way.
    assert_same(load(layers=[1, 2]), layers_of(TENSORS, [1, 2]))
    assert rule.hits == 1


@pytest.mark.parametrize("fault", ALWAYS)
def test_a_proxy_that_reshapes_every_reply_is_understood(hub, fault):
    add(hub, TENSORS)
    hub.fail(ALWAYS[fault], times=None)
    assert_same(load(layers=[1, 2]), layers_of(TENSORS, [1, 2]))
    assert hub.sent(WEIGHTS) < 0.6 * SIZE


@pytest.mark.parametrize("at", [3, 100, INSIDE])
def test_one_wrong_byte_is_fetched_again(hub, at):
    add(hub, TENSORS)
    rule = hub.fail(faults.flip(), path=f"*{WEIGHTS}", at=at)
    assert_same(load(), TENSORS)
    assert rule.hits == 1


@pytest.mark.parametrize("path", ["*.index.json", "config.json"])
def test_one_wrong_byte_in_a_small_file_is_fetched_again(hub, path):
    files = models.llama(shards=2)
    hub.add(REPO, files)
    rule = hub.fail(faults.flip(), path=path)
    assert models.read(preheat.pull(SOURCE)) == files
    assert rule.hits == 1


def test_a_byte_that_is_always_wrong_names_the_hash_and_is_not_kept(hub, cache):
    add(hub, TENSORS)
    hub.fail(faults.flip(), at=INSIDE, times=None)
    with pytest.raises(preheat.IntegrityError, match=r"model.safetensors has the SHA-256 hash"):
        load()
    assert data_files(cache) == []
    hub.heal()
    assert_same(load(), TENSORS)


def test_a_stream_raises_at_its_end_if_the_hash_fails(hub, short_requests):
    add(hub, TENSORS)
    hub.fail(faults.flip(), at=INSIDE)
    hub.fail(lambda *_: hub.held.wait(60) and None, at=SIZE - MB)
    items = preheat.stream(SOURCE, framework="numpy")
    next(items)
    hub.held.set()
    with pytest.raises(preheat.IntegrityError, match="may be wrong"):
        list(items)
    assert_same(load(), TENSORS)


def test_a_loop_over_tensors_raises_once_the_hash_shows_one_was_wrong(hub):
    add(hub, TENSORS)
    hub.fail(faults.flip(), at=INSIDE)
    with preheat.open(SOURCE, "numpy") as model:
        with pytest.raises(preheat.IntegrityError, match="may be wrong"):
            [model.get_tensor(name) for name in TENSORS]
        assert_same({name: model.get_tensor(name) for name in TENSORS}, TENSORS)


def test_a_wrong_byte_from_an_earlier_partial_load_is_found_and_named(hub):
    add(hub, TENSORS)
    hub.fail(faults.flip(), at=INSIDE)
    load(layers=2)
    with pytest.warns(preheat.PreheatWarning, match="loaded from it earlier may be wrong"):
        assert_same(load(), TENSORS)


def test_a_drop_loses_no_more_than_was_in_flight(hub):
    add(hub, TENSORS)
    rule = hub.fail(faults.drop(300_000), times=20, after=1)
    assert_same(load(), TENSORS)
    assert rule.hits == 20
    assert hub.sent(WEIGHTS) < SIZE + 20_000


def test_a_stall_times_out(hub, monkeypatch):
    monkeypatch.setattr(retry, "SILENCE", 1.0)
    add(hub, TENSORS)
    rule = hub.fail(faults.stall(), at=INSIDE)
    assert_same(load(), TENSORS)
    assert rule.hits == 1


def test_retry_after_is_honoured(hub):
    add(hub, stack(1))
    times = []
    hub.fail(faults.call(lambda: times.append(time.monotonic())), at=MB // 2, times=None)
    hub.fail(faults.status(429, retry_after=1), at=MB // 2)
    assert_same(load(), stack(1))
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [(faults.page("html"), "page"), (faults.status(503), "503"), (faults.status(416), "416")],
)
def test_a_fault_that_lasts_is_named_and_nothing_cached_is_lost(hub, fault, message):
    add(hub, TENSORS)
    load(layers=0)
    hub.fail(fault, times=None)
    with pytest.raises(preheat.OriginError, match=message):
        load()
    assert_same(load(layers=0), layers_of(TENSORS, [0]))
    hub.heal()
    assert_same(load(), TENSORS)


def test_an_origin_that_ignores_ranges_is_read_once_through(hub):
    tensors = stack(16, 4 * MB)
    add(hub, tensors)
    hub.rate = 200e6  # or loopback's buffers would take megabytes that no one reads
    hub.fail(faults.ignore_range(), times=None)
    assert_same(load(layers=range(1, 16, 2)), layers_of(tensors, range(1, 16, 2)))
    assert hub.sent(WEIGHTS) < 1.5 * size_of(tensors)


def test_a_signed_link_that_expires_is_resolved_again_and_gets_no_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.redirect = True
    hub.add(REPO, models.checkpoint(TENSORS), gated="hf_secret")
    hub.fail(faults.call(hub.expire_links), port="cdn", after=1)
    assert_same(load(), TENSORS)
    at_cdn = [request for request in hub.requests if request.port == "cdn"]
    assert 403 in {request.status for request in at_cdn}
    assert not any("Authorization" in request.headers for request in at_cdn)


def test_no_credential_reaches_the_store(hub, cache, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.redirect = True
    hub.add(REPO, models.checkpoint(stack()))
    preheat.pull(SOURCE)
    url = hub.plain_url(REPO).replace("://", "://me:hf_secret@")
    preheat.pull(f"{url}/model.safetensors?X-Amz-Signature=hf_secret")
    for path in cache.path.rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        assert b"hf_secret" not in content + bytes(path)
        assert hub.signature.encode() not in content


def test_an_object_replaced_in_mid_download_is_never_mixed(hub):
    add(hub, TENSORS)
    new = stack(4, 5 * MB, seed=1)
    hub.fail(faults.call(lambda: add(hub, new)), at=0)
    assert_same(load(f"{hub.plain_url(REPO)}/model.safetensors"), new)


def test_a_pinned_object_that_was_replaced_says_so(minio):
    minio.put(models.checkpoint(TENSORS), "m")
    with preheat.open(f"{minio.url}/m", "numpy") as model:
        model.load(layers=0)
        minio.put(models.checkpoint(stack(4, 5 * MB, seed=1)), "m")
        with pytest.raises(preheat.ChangedError):
            model.load(layers=1)
    assert_same(load(model.source, layers=0), layers_of(TENSORS, [0]))
    with pytest.raises(preheat.ChangedError, match="has changed"):
        preheat.Cache(store=preheat.MemoryStore()).load(model.source)


@pytest.mark.parametrize("trouble", ["down", "429", "403", "silent", "page"])
@pytest.mark.parametrize("plain", [False, True])
def test_a_cached_model_loads_with_the_origin_in_trouble(hub, trouble, plain, monkeypatch):
    monkeypatch.setattr("preheat._cache.resolve._CHECK_SECONDS", 0.5)
    add(hub, stack(), shards=2)
    source = hub.plain_url(REPO) if plain else SOURCE
    load(source)
    if trouble == "down":
        hub.down()
    else:
        fault = {
            "429": faults.status(429, retry_after=100),
            "403": faults.status(403),
            "silent": lambda *_: hub.held.wait(30) and None,
            "page": faults.page(),
        }[trouble]
        hub.fail(fault, path="*", method=None, times=None)
    with pytest.warns(preheat.PreheatWarning, match="Using the cached"):
        assert_same(load(source), stack())
    hub.held.set()


def test_an_update_that_was_cut_short_leaves_the_old_version_loadable(hub):
    add(hub, stack())
    load()
    add(hub, stack(seed=1))
    load(layers=0)
    hub.down()
    with pytest.warns(preheat.PreheatWarning) as caught:
        assert_same(load(), stack())
    assert "Using the older" in str(caught[-1].message)


@pytest.mark.parametrize("name", ["PREHEAT_OFFLINE", "HF_HUB_OFFLINE"])
def test_offline_sends_nothing(hub, monkeypatch, name):
    add(hub, stack())
    load(layers=0)
    hub.reset()
    monkeypatch.setenv(name, "1")
    assert_same(load(layers=0), layers_of(stack(), [0]))
    for source in (SOURCE, "hf://org/other"):
        with pytest.raises(preheat.OriginError, match="offline"):
            load(source)
    assert hub.requests == []


def test_an_outage_in_mid_download_is_sat_out(hub, monkeypatch):
    import threading

    monkeypatch.setattr(retry, "OUTAGE", 60)
    add(hub, TENSORS)
    hub.hold_after(SIZE // 2)
    job = preheat.preload(SOURCE)
    assert hub.held.wait(60)
    hub.down()
    hub.release()
    timer = threading.Timer(1, hub.up)
    timer.start()
    job.wait()
    timer.join()
    assert_same(load(), TENSORS)


def test_a_paged_listing_and_an_empty_file_are_pulled_whole(hub):
    hub.page_size = 2
    files = models.llama(shards=3) | {"empty.txt": b"", "also empty": b"", "a/b/c.txt": b"c"}
    hub.add(REPO, files)
    assert models.read(preheat.pull(SOURCE)) == files


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("org/gated", preheat.AccessError, "is gated"),
        ("org/misspelt", preheat.NotFoundError, "misspelt, or private"),
        ("org/model@nope", preheat.NotFoundError, "no revision 'nope'"),
        ("org/model/modle.safetensors", preheat.NotFoundError, "Did you mean"),
    ],
)
def test_a_wrong_name_says_which_part_is_wrong(hub, source, error, message):
    files = models.checkpoint({"a": np.ones(3, np.float32)})
    hub.add(REPO, files)
    hub.add("org/gated", files, gated="hf_secret")
    with pytest.raises(error, match=message):
        load(source)


def test_a_server_with_a_page_for_every_name_adds_no_file(hub):
    files = models.llama()
    hub.add(REPO, files)
    page = faults.page()
    hub.fail(lambda q, r: r.status == 404 and page(q, r), path="*", method=None, times=None)
    assert models.read(preheat.pull(hub.plain_url(REPO))) == files


@pytest.mark.parametrize("pinned", [False, True])
def test_a_cached_repo_in_another_letter_case_is_the_last_resort(hub, cache, pinned):
    source = add(hub, stack())
    other = "hf://Org/MODEL" + (source.removeprefix(SOURCE) if pinned else "")
    load()
    hub.down()
    for offline in (True, False):
        with pytest.warns(preheat.PreheatWarning, match=f"Using the cached {source}"):
            assert_same(preheat.Cache(offline=offline).load(other, framework="numpy"), stack())
    cache.remove(other)
    assert cache.list() == []


def test_an_origin_that_tells_letter_cases_apart_is_believed(hub):
    add(hub, stack())
    hub.add("Org/MODEL", models.checkpoint(stack(seed=1)))
    for _ in range(2):
        assert_same(load(), stack())
        assert_same(load("Org/MODEL"), stack(seed=1))
    with pytest.raises(preheat.NotFoundError):
        load("ORG/model")
