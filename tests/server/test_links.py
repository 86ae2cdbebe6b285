"""Xet's and ollama's routes as any program sees them: who is let in, and what is refused."""

import base64
import os

import pytest

from preheat import NotFoundError, UsageError
from preheat._server.ollama_models import choose_files
from tests.server.helpers import add, serve, shared_server
from tests.support import models
from tests.support.xet import list_xet_hashes, xet_hash, xorb

__all__ = ["serve"]
TOKEN = "hf_" + "s3cr" * 10
pair, hub, server = shared_server("--public", "open/*", PREHEAT_TOKEN=TOKEN)


def xet_file(hub, owner="org"):
    """A repo with a new file, the hub's Xet hash of that, and its bytes."""
    list_xet_hashes(hub)
    files = {"data.bin": os.urandom(300_000)}
    hub.add(repo := f"{owner}/{os.urandom(4).hex()}", files)
    row = hub.repos[repo].revisions["main"].rows["data.bin"]
    return repo, xet_hash(row["lfs"]), files["data.bin"]


def xet_token(server, repo, token=TOKEN, **options):
    return server.get(f"/api/models/{repo}/xet-read-token/main", token=token, **options)


def plan(server, grant, name, route="v2/reconstructions", **options):
    return server.get(f"/xet/{route}/{name}", token=grant, **options)


def link_in(server, reply):
    return next(iter(reply.json()["xorbs"].values()))[0]["url"].removeprefix(server.url)


def test_a_grant_opens_one_source_by_one_route(hub, server):
    (repo, name, data), (other, other_name, _) = xet_file(hub), xet_file(hub)
    assert xet_token(server, repo, None).status == 401
    grant = xet_token(server, repo).json()["accessToken"]
    link = link_in(server, plan(server, grant, name))
    assert server.get(link).data == xorb(data)

    body, signature = grant.split(".")
    claim = base64.urlsafe_b64decode(body + "==")
    assert TOKEN not in grant + link + claim.decode()
    altered = base64.urlsafe_b64encode(claim.replace(repo.encode(), other.encode())).decode()
    of_link = link.split("/")[3]
    for wrong in (None, "é", body, f"{altered}.{signature}", of_link):
        assert plan(server, wrong, name).status == 403
    assert plan(server, grant, other_name).status == 404
    assert server.get(link.replace(of_link, grant)).status == 403
    assert server.get(f"/{repo}/resolve/main/data.bin", token=grant).status == 401
    assert server.get(f"/v2/{repo}/manifests/latest", token=grant).status == 401


def test_grants_expire_and_go_with_the_token(hub, serve):
    (repo, name, _), server = xet_file(hub), serve(PREHEAT_TOKEN=TOKEN, limits={"xet._LIFE": 0})
    assert plan(server, xet_token(server, repo).json()["accessToken"], name).status == 403
    server.limits = None
    server.kill()
    server.start()
    grant = xet_token(server, repo).json()["accessToken"]
    link = link_in(server, plan(server, grant, name))
    server.env["PREHEAT_TOKEN"] = "another"
    server.kill()
    server.start()
    assert (plan(server, grant, name).status, server.get(link).status) == (403, 403)


def test_ranges_of_a_public_file_in_every_version(hub, server):
    repo, name, data = xet_file(hub, "open")
    grant = xet_token(server, repo, None).headers["X-Xet-Access-Token"]
    for route in ("reconstruction", "v1/reconstructions", "v2/reconstructions"):
        reply = plan(server, grant, name, route, headers={"Range": "bytes=5-999999"})
        assert server.get(link := link_in(server, reply)).data == xorb(data[5:])
    assert plan(server, grant, name, headers={"Range": "bytes=300000-400000"}).status == 416
    assert server.get(link, headers={"Range": "bytes=0-9"}).status == 416
    for term in ("0-300001", "5-5", "-1-4", "x"):
        assert server.get(f"{link.rpartition('/')[0]}/{term}").status == 404


def test_a_commit_that_was_listed_without_xet_hashes_is_listed_again(hub, server):
    repo, name, data = xet_file(hub)
    hub.heal()
    grant = xet_token(server, repo).json()["accessToken"]
    list_xet_hashes(hub)
    assert server.get(link_in(server, plan(server, grant, name))).data == xorb(data)


@pytest.mark.parametrize(
    ("headers", "url"),
    [
        ({"Host": "cache", "X-Forwarded-Proto": "https"}, "https://cache/xet"),
        ({"X-Forwarded-Host": "a, b", "X-Forwarded-Port": "81"}, "http://a:81/xet"),
        ({"Forwarded": 'proto=https;host="[::1]:8443", host=inner'}, "https://[::1]:8443/xet"),
        ({"X-Forwarded-Prefix": '/a"b'}, None),
        ({"X-Forwarded-Proto": "javascript"}, None),
    ],
)
def test_links_lead_to_the_proxy(hub, server, headers, url):
    reply = xet_token(server, xet_file(hub)[0], headers=headers)
    assert (reply.status, reply.json().get("casUrl")) == (200 if url else 400, url)


def test_ollamas_blobs_outlast_a_restart_a_new_commit_and_the_hub(hub, serve):
    server, data = serve(PREHEAT_TOKEN=TOKEN), models.gguf_llama(seed=5)["model.gguf"]
    repo = add(hub, {"model.gguf": data})
    manifest = server.get(f"/v2/{repo}/manifests/latest", token=TOKEN).json()
    blob = f"/v2/{repo}/blobs/{manifest['layers'][0]['digest']}"
    hub.add(repo, models.gguf_llama(seed=6))
    server.kill()
    server.start()
    reply = server.get(blob, token=TOKEN, redirect=False)
    assert reply.data == data
    hub.down()
    try:
        link = f"/v2/{repo}{reply.headers['Location'].removeprefix('..')}"
        assert server.get(link, headers={"Range": "bytes=9-99"}).data == data[9:100]
        server.kill()
        server.start()
        assert server.get(f"/v2/{repo}/manifests/latest", token=TOKEN).json() == manifest
    finally:
        hub.up()
    refused = server.get(link + "0")
    assert (refused.status, refused.data) == (403, b"")
    assert server.get(blob).status == 401
    assert server.get(blob[:-1] + "x", token=TOKEN).status == 404
    assert server.get(f"/v2/{repo}/login?ts=1", headers={"Authorization": "a:b"}).status == 401


@pytest.mark.parametrize(
    ("paths", "tag", "want"),
    [
        ("m-Q2_K m-Q4_K_M m-Q4_0 m-f16", "latest", "m-Q4_K_M"),
        ("m-Q2_K m-Q8_0 m-Q5_K_M m-f16", "latest", "m-Q5_K_M"),
        ("m-Q2_K m-Q3_K_L", "LATEST", "m-Q3_K_L"),
        ("m mmproj-f32 mmproj-f16", "latest", "m mmproj-f16"),
        ("m-UD-Q4_K_XL m-Q4_K_M", "q4_k_xl", "m-UD-Q4_K_XL"),
        ("m-q8_0 m-q8_0-00001-of-00002 m-q8_0-00002-of-00002", "Q8_0", "m-q8_0"),
        ("a-Q8_0 b-Q8_0 mmproj-a-F16 mmproj-b-F32", "B-q8_0.gguf", "b-Q8_0 mmproj-b-F32"),
        ("a-Q8_0 b-Q8_0", "Q8_0", UsageError("several models .*: a-Q8_0.gguf, b-Q8_0.gguf")),
        ("m-Q4_K_M", "Q4_K", UsageError("no model .*: Q4_K_M")),
        ("m-Q8_0-00001-of-00002", "Q8_0", NotFoundError("00002-of-00002.gguf is missing")),
        ("mmproj-F16", "latest", UsageError("no GGUF model")),
    ],
)
def test_what_a_tag_means(paths, tag, want):
    paths = [f"{name}.gguf" for name in paths.split()]
    if isinstance(want, Exception):
        with pytest.raises(type(want), match=str(want)):
            choose_files(paths, tag, "org/name")
    else:
        chosen = choose_files(paths, tag, "org/name")
        assert [*chosen.weights, *chosen.projector] == [f"{it}.gguf" for it in want.split()]
