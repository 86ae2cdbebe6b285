"""What the hub's mirrors leave out, and what becomes of its logins and quota."""

import os
import re
import warnings
from pathlib import Path

import pytest

import preheat
from tests.support import faults, models

FILES = models.llama() | {"sub/notes.txt": b"notes"}


def pulled(source="org/name", **options):
    folder = preheat.Cache(**options).pull(source)
    return {path: (folder / path).read_bytes() for path in FILES}


def log_in(token):
    Path(os.environ["HF_HOME"]).mkdir(exist_ok=True)
    Path(os.environ["HF_HOME"], "token").write_text(token)


def expire(hub, token):
    def refuse(request, reply):
        if request.headers["Authorization"] == f"Bearer {token}":
            return faults.status(401)(request, reply)
        return None

    hub.fail(refuse, path="*", method=None, times=None)


def test_the_next_page_is_asked_of_the_mirror(hub, tiny):
    def as_the_real_hub_wrote_it(request, reply):
        if link := reply.headers.get("Link"):
            reply.headers["Link"] = link.replace(hub.url, real.url)

    real = tiny(lambda request: (403, {}, b""))
    hub.add("org/name", FILES)
    hub.page_size = 2
    hub.fail(as_the_real_hub_wrote_it, path="*/tree/*", times=None)
    assert pulled() == FILES
    assert not real.requests


@pytest.mark.parametrize("status", [404, 405, 501])
def test_a_mirror_with_no_tree_route_is_listed_by_siblings(hub, tmp_path, status):
    hub.add("org/name", FILES)
    hub.fail(faults.status(status), path="*/tree/*", times=None)
    hub.fail(faults.flip(), path="*.safetensors", at=20_000)  # The hashes come along too.
    assert pulled() == FILES
    hub.heal()
    hub.add("org/name", FILES | {"new.txt": b""})
    hub.reset()
    assert pulled() == FILES
    assert hub.sent(".safetensors") == 0  # Both listings give a file one key.


def test_a_mirror_that_cannot_list_is_named_as_the_cause(hub):
    def without_sizes(request, reply):
        reply.body = re.sub(rb'"(size|lfs)"', rb'"no_\1"', reply.body)

    hub.add("org/name", FILES)
    hub.fail(faults.status(404), path="*/tree/*", times=None)
    hub.fail(without_sizes, path="*/revision/*", times=None)
    with pytest.raises(preheat.OriginError, match="no `tree` route"):
        pulled()


@pytest.mark.parametrize("redirect", [False, True])
def test_an_expired_login_does_not_fail_a_public_load(hub, redirect):
    hub.add("org/name", FILES)
    hub.redirect = redirect
    log_in("hf_oauth_old")
    expire(hub, "hf_oauth_old")
    with pytest.warns(preheat.PreheatWarning, match="expired.*hf auth login") as caught:
        assert pulled() == FILES
    assert len(caught) == [request.status for request in hub.requests].count(401) == 1


@pytest.mark.parametrize("lock", ["gated", "private"])
def test_an_expired_login_is_named_where_one_is_needed(hub, lock):
    hub.add("org/name", FILES, **{lock: "hf_oauth_new"})
    log_in("hf_oauth_old")
    expire(hub, "hf_oauth_old")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", preheat.PreheatWarning)
        with pytest.raises(preheat.AccessError, match="refused the token"):
            pulled()


def test_an_open_model_takes_up_a_new_login(hub):
    hub.add("org/name", FILES, private="first")
    log_in("first")
    with preheat.open("org/name", framework="numpy") as model:
        hub.repos["org/name"].private = "second"
        expire(hub, "first")
        log_in("second")
        assert model.load(layers=1)


def test_the_wait_of_a_429_holds_for_every_load(hub):
    hub.add("org/name", FILES)
    pulled()
    hub.reset()
    hub.fail(faults.status(429, headers={"RateLimit": '"api";r=0;t=200'}), path="/api/*")
    for _ in range(3):
        with pytest.warns(preheat.PreheatWarning, match="Using the cached.*too many requests"):
            assert pulled() == FILES
    assert len(hub.requests) == 1
