"""Tokens, public sources, what may be fetched, and what the server shows of itself."""

import base64
import html
import http.client
import json
import os
import subprocess
from contextlib import closing, suppress

import pytest
import urllib3

import preheat
from tests.server.helpers import (
    ProxyNginx,
    add,
    download_together,
    llama,
    serve,
    shared_server,
    size_of,
    until,
)
from tests.support import models, tools

__all__ = ["serve"]
pair, hub, server = shared_server(
    "--public", "open/*", PREHEAT_TOKEN="read", PREHEAT_WRITE_TOKEN="write", HF_TOKEN="hf_server"
)


def routes(repo):
    query = f"?source=hf://{repo}&path=model.safetensors&layer=0"
    hubs = ("", "/revision/main", "/tree/main", "/refs")
    return [
        f"/{repo}/resolve/main/model.safetensors",
        *(f"/api/models/{repo}{rest}" for rest in hubs),
        *(f"/v1/{route}{query}" for route in ("snapshot", "file", "manifest", "layer")),
    ]


def test_all_that_gives_or_names_weights_needs_the_token(hub, server):
    repo = add(hub, llama(), private="hf_server")
    for path in (*routes(repo), "/"):
        assert [server.get(path, token=token).status for token in (None, "wrong")] == [401, 401]
    assert not hub.requests
    for path in (*routes(repo), "/"):
        reply = server.get(path, token="read")
        assert (reply.status, "Access-Control-Allow-Origin" in reply.headers) == (200, False)
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hf_server"}
    for path in ("/v1/models", "/v1/demand"):
        assert repo in server.get(path, token="read").data.decode()
    for path in ("/v1/models", "/v1/demand", "/metrics", "/healthz", "/preheat.js"):
        reply = server.get(path, headers={"Host": "10.1.2.3:7070"})
        assert (reply.status, repo in reply.data.decode()) == (200, False)
    password = {"Authorization": f"Basic {base64.b64encode(b'me:read').decode()}"}
    assert [server.get(path, headers=password).status for path in ("/", routes(repo)[0])] == [
        200,
        401,
    ]


def test_clients_give_the_token(hub, server, tmp_path, monkeypatch, nowhere):
    repo = add(hub, files := llama())
    monkeypatch.setenv("HF_TOKEN", "read")
    assert download_together([server], repo, tmp_path) == [files]
    monkeypatch.setenv("HF_ENDPOINT", nowhere)
    with (
        pytest.warns(UserWarning, match="token"),
        pytest.raises(preheat.AccessError, match="token"),
    ):
        preheat.Cache(servers=server.url).pull(repo)
    monkeypatch.setenv("PREHEAT_TOKEN", "read")
    assert models.read(preheat.Cache(servers=server.url).pull(repo)) == files


def test_public_sources_need_no_token_and_have_cors(hub, server):
    hub.add("open/model", llama())
    site = {"Origin": "https://app.example"}
    for path in routes("open/model"):
        reply = server.get(path, headers=site)
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "*")
        asked = server.request("OPTIONS", path, headers=site)
        assert "Range" in asked.headers["Access-Control-Allow-Headers"]
    absent = server.get("/open/model/resolve/main/absent", headers=site)
    exposed = set(absent.headers["Access-Control-Expose-Headers"].split(", "))
    assert {
        "ETag",
        "Content-Range",
        "Content-Length",
        "X-Repo-Commit",
        "X-Error-Code",
        "Link",
    } <= exposed
    closed = server.request("OPTIONS", "/org/closed/resolve/main/x", headers=site)
    assert "Access-Control-Allow-Origin" not in closed.headers


def test_anyones_reports_count_no_more_than_a_download(hub, serve):
    server = serve("--public", "open/*", PREHEAT_TOKEN="read")
    hub.add("open/used", files := llama())
    client = preheat.Cache(servers=server.url)
    client.load("hf://open/used", layers=0, framework="numpy")
    until(lambda: server.get("/v1/demand").json()["demand"])
    [model] = {json.loads(line)["model"] for line in history(server)}

    def counted(token=None, **changes):
        use = {"source": "hf://open/used", "model": model, "size": 10**12} | changes
        before = len(history(server))
        assert server.request("POST", "/v1/uses", json=use, token=token).status == 204
        return len(history(server)) - before

    assert counted(model="0" * 32) == counted(source="hf://open/other") == 0
    assert sum(counted(layers=[[n, n + 1]]) for n in range(10)) <= 1
    assert max(json.loads(line)["size"] for line in history(server)) <= size_of(files)
    assert [counted("read"), counted("read", model="0" * 32)] == [1, 1]


def test_anyone_who_asks_for_a_layer_again_adds_no_demand(hub, server):
    hub.add("open/layers", llama())

    def counted(layer, token=None):
        assert server.get(f"/v1/layer?source=hf://open/layers&layer={layer}", token=token).data
        uses = [use for use in map(json.loads, history(server)) if "open/layers" in use["source"]]
        return sum(use.get("layers") == [[layer, layer + 1]] for use in uses)

    assert [counted(0), counted(0), counted(1), counted(0, "read")] == [1, 1, 1, 2]


def history(server):
    return (server.cache / "history").read_bytes().strip().splitlines()


def test_only_the_names_that_match_are_public(hub, server):
    for repo in ("open", "opened/model", "Open/model", "closed/open", "closed/model"):
        hub.add(repo, {"a.bin": b"secret"})
        assert server.get(f"/{repo}/resolve/main/a.bin").status == 401, repo
    hub.add("open/door", {"b.bin": b"public"})
    for name in (
        *("open/../closed/model", "open/%2e%2e/closed/model", "open/..%2Fclosed%2Fmodel"),
        *(
            "open%2F..%2Fclosed/model",
            "open/door@..%2F..%2Fclosed%2Fmodel",
            "open/door/../../closed/model",
        ),
        "open/door/resolve/..%2F..%2F..%2Fclosed%2Fmodel",
    ):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as raw:
            raw.request("GET", f"/{name}/resolve/main/a.bin")  # sent as it is spelt
            assert raw.getresponse().status in (400, 401, 404), name
        reply = server.get("/v1/file", fields={"source": f"hf://{name}", "path": "a.bin"})
        assert reply.status in (400, 401, 404), name
    assert not [request for request in hub.requests if "closed" in request.path]


def test_no_token_is_logged_kept_or_repeated(hub, server):
    repo, secret = add(hub, llama()), "hf_mistyped"
    replies = [server.get(path, token=secret) for path in (*routes(repo), "/absent")]
    replies += [server.get(path, token="read") for path in routes(repo)]
    for source in (
        f"http://me:{secret}@127.0.0.1/a.gguf",
        f"http://127.0.0.1/a.gguf?token={secret}",
    ):
        replies.append(server.get("/v1/snapshot", fields={"source": source}, token="read"))
        assert replies[-1].status == 403
    seen = [server.log.encode(), *(reply.data + str(reply.headers).encode() for reply in replies)]
    for path in server.cache.rglob("*"):
        with suppress(IsADirectoryError, FileNotFoundError):
            seen.append(path.read_bytes())
    assert not [it for it in seen if b"hf_mistyped" in it or b"hf_server" in it]


def test_writing_needs_the_write_token(server):
    for method, route in (
        *(("PUT", "uploads"), ("POST", "models"), ("PUT", "layer"), ("DELETE", "models")),
        *(("POST", "preloads"), ("GET", "preloads/1"), ("DELETE", "preloads/1")),
    ):
        for token in (None, "read"):
            assert (
                server.request(method, f"/v1/{route}?source=hf://open/a", token=token).status == 401
            )


def test_it_reads_only_the_hub_and_what_is_allowed(hub, serve, tmp_path):
    for repo in ("web/allowed", "web/other"):
        hub.add(repo, llama())
    allowed, other = hub.plain_url("web/allowed"), hub.plain_url("web/other")
    server, local = serve("--allow", allowed), models.write(llama(), tmp_path / "local")
    for source in (
        *(other, f"{allowed}-too", f"{allowed}/../../other/files", f"{allowed}/%2e%2e/x.gguf"),
        *(
            f"{allowed}/a%252F..%252Fx.gguf",
            f"{allowed}/x.gguf?next=1",
            f"{allowed}/{{layer_id}}.gguf",
        ),
        *(str(local), f"file://{local}", ".", "s3://bucket/model"),
    ):
        assert server.get("/v1/snapshot", fields={"source": source}).status in (400, 403), source
    assert not hub.requests
    for path, status in (("config.json", 200), ("../../other/files/config.json", 404)):
        assert server.get("/v1/file", fields={"source": allowed, "path": path}).status == status

    # With no token, a web page must not get in by a rebound name or from its own site.
    path = f"/{add(hub, llama())}/resolve/main/config.json"
    for headers, status in (
        ({"Host": f"localhost:{server.port}"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Origin": "https://app.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ):
        assert {server.get(it, headers=headers).status for it in (path, "/", "/v1/models")} == {
            status
        }
    assert server.request("DELETE", "/v1/models?source=hf://org/a").status == 403


def test_a_start_that_fails_says_why(server, cli, tmp_path):
    for flags, status, message in (
        (["--port", server.port], 1, "Choose another --port"),
        (["--port", 0, "--host", "a..b", "--public", "*"], 2, "--host"),
        (["--port", 0, "--cert", tmp_path / "absent.pem"], 2, "absent.pem"),
    ):
        done = cli("serve", *flags)
        assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_it_prints_the_settings_for_clients_but_no_token(server):
    for line in (f"HF_ENDPOINT={server.url}", f"PREHEAT_SERVERS={server.url}", "HF_TOKEN="):
        assert line in server.log
    assert "=read" not in server.log


def test_metrics_count_hits_and_misses(hub, server):
    hub.add("open/counted", {"a.bin": b"m" * 5000})
    names = ("requests_total", "served_bytes_total", "load_seconds_count")

    def counts():
        found = [server.metric(f"preheat_{n}", result=r) for n in names for r in ("hit", "miss")]
        return [*found, server.metric("preheat_origin_bytes_total")]

    before = counts()
    for _ in range(3):
        server.get("/open/counted/resolve/main/a.bin")
    assert [b - a for a, b in zip(before, counts(), strict=True)] == [
        2,
        1,
        10_000,
        5000,
        2,
        1,
        5000,
    ]


def test_the_status_page_shows_layers_and_names_stay_text(hub, server):
    path = "<img src=x onerror=alert(1)>.gguf"
    hub.add("org/markup", {path: models.gguf_llama(seed=21)["model.gguf"], "b.gguf": b"other"})
    server.get("/org/markup/resolve/main/" + path.replace(" ", "%20"), token="read")
    repo = add(hub, llama(layers=6))
    server.get(f"/v1/layer?source=hf://{repo}&layer=4", token="read")
    page = server.get("/", token="read").data.decode()
    assert "1 of 6 (4)" in page
    assert html.escape(path) in page
    assert "<img" not in page


def test_with_no_token_another_account_is_anyone(hub, serve):
    tools.require(os.geteuid() == 0, "Only root can act as another account.")
    server, repo = serve("--public", "open/*"), add(hub, {"a.bin": b"secret"})
    hub.add("open/to-all", {"a.bin": b"public"})

    def get(path, user):
        command = [tools.require("curl"), "-qs", "--noproxy", "*", server.url + path]
        return subprocess.run(command, user=user, capture_output=True, cwd="/").stdout

    assert get(f"/{repo}/resolve/main/a.bin", 0) == b"secret"
    assert b"has no token" in get(f"/{repo}/resolve/main/a.bin", 65534)
    assert repo.encode() not in get("/v1/models", 65534) + get("/", 65534)
    assert get("/open/to-all/resolve/main/a.bin", 65534) == b"public"


def test_with_no_token_a_proxy_is_anyone(hub, serve, tmp_path):
    server, path = serve(), f"/{add(hub, {'a.bin': b'secret'})}/resolve/main/a.bin"
    assert server.get(path).data == b"secret"
    for name in ("Forwarded", "Via", "X-Forwarded-For", "X-Real-IP"):
        assert server.get(path, headers={name: "proxy"}).status == 403
    with ProxyNginx(tmp_path / "nginx", server.url, "proxy_http_version 1.0;") as nginx:
        assert urllib3.request("GET", nginx.url + path).status == 403
