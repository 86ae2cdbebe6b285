"""The server as one client of the hub: what it passes on, its quota and its login."""

import json
import time

import pytest

import preheat
from tests.server.helpers import add, downloaded, llama, serve, together, until
from tests.support import faults

__all__ = ["serve"]
TAGS = ["base_model:mistralai/Mistral-Nemo-Base-2407"]


@pytest.fixture
def stock():
    import huggingface_hub

    return huggingface_hub


def test_model_info_is_the_hubs_and_outlives_it(hub, serve, stock):
    def describe(request, reply):
        more = {"tags": TAGS, "pipeline_tag": "text-generation"}
        reply.body = json.dumps(json.loads(bytes(reply.body)) | more).encode()

    server, repo = serve(), add(hub, {"a.bin": b"weights"})
    hub.fail(describe, times=None, path="/api/*/revision/*")
    assert server.get(f"/{repo}/resolve/main/a.bin").data == b"weights"
    for is_up in (True, False):
        if not is_up:
            server.stop()
            hub.down()
            server.start()
        info = stock.HfApi(server.url).model_info(repo)
        assert (info.tags, info.pipeline_tag) == (TAGS, "text-generation")
        assert [sibling.rfilename for sibling in info.siblings] == ["a.bin"]
        stock.HfApi(server.url).auth_check(repo)


def test_model_info_is_kept_though_no_client_has_asked(hub, serve, stock):
    def describe(request, reply):
        reply.body = json.dumps(json.loads(bytes(reply.body)) | {"tags": TAGS}).encode()

    server, repo = serve(), add(hub, llama())
    hub.fail(describe, times=None, path="/api/*/revision/*")
    preheat.Cache(servers=server.url).pull(repo)
    until(lambda: list(server.cache.glob("records/replies/[!.]*")))
    hub.down()
    assert stock.HfApi(server.url).model_info(repo).tags == TAGS


def test_auth_check_and_a_new_login(hub, serve, stock):
    server, gated = serve(), add(hub, {"a.bin": b"gated"}, gated="hf_new")
    private, api = add(hub, {"a.bin": b"private"}, private="hf_new"), stock.HfApi(server.url)
    with pytest.raises(stock.errors.GatedRepoError):
        api.auth_check(gated)
    with pytest.raises(stock.errors.RepositoryNotFoundError):
        api.auth_check(private)
    assert server.get(f"/{gated}/resolve/main/a.bin").status == 403
    log_in(server, "hf_new")
    for repo in (gated, private):
        api.auth_check(repo)


def log_in(server, token):
    (server.folder / "hf").mkdir(exist_ok=True)
    (server.folder / "hf" / "token").write_text(token)


def test_a_running_server_takes_up_a_new_login(hub, serve):
    server, repo = serve(), add(hub, {"a.bin": b"first", "b.bin": b"second"}, gated="hf_old")
    log_in(server, "hf_old")
    assert server.get(f"/{repo}/resolve/main/a.bin").data == b"first"
    hub.repos[repo].gated = "hf_new"
    log_in(server, "hf_new")
    assert server.get(f"/{repo}/resolve/main/b.bin").data == b"second"


def test_kernel_repos(hub, serve, stock, cli, tmp_path):
    server, files = serve(), {"build/torch-cpu/__init__.py": b"x = 1", "build/torch-cpu/k.so": b"k"}
    hub.add("kernels/org/relu", {"README.md": b"Use v1."})
    commit, kernel = hub.add("kernels/org/relu", files, "v1"), {"repo_type": "kernel"}
    overview = faults.status(200, body=b'{"name": "org", "trustedKernelPublisher": true}')
    hub.fail(overview, path="/api/organizations/org/overview")
    for run in ("up", "down"):
        if run == "down":
            server.stop()
            hub.down()
            server.start()
        api = stock.HfApi(server.url)
        assert api.get_organization_overview("org").trustedKernelPublisher
        branches = api.list_repo_refs("org/relu", **kernel).branches
        assert {it.name: it.target_commit for it in branches}["v1"] == commit
        api.snapshot_download("org/relu", revision=commit, local_dir=tmp_path / run, **kernel)
        assert downloaded(tmp_path / run) == files
    assert "kernels/org/relu" in cli("ls", env={"PREHEAT_CACHE": str(server.cache)}).stdout


def test_another_letter_case_is_served_with_the_hub_down(hub, serve):
    server, commit = serve(), hub.add("Org/Mixed", {"a.bin": b"weights"})
    assert server.get("/Org/Mixed/resolve/main/a.bin").data == b"weights"
    hub.down()
    urls = [f"/org/mixed/resolve/{revision}/a.bin" for revision in ("main", commit)]
    assert together(lambda url: server.get(url).data, urls) == [b"weights"] * 2


def test_one_check_serves_many_clients(hub, serve):
    server, repo = serve(), add(hub, {"a.bin": b"weights"})
    began = time.monotonic()
    for _ in range(10):
        for url in (f"/api/models/{repo}", f"/api/models/{repo}/tree/main", "/api/models/org/no"):
            server.get(url)
        server.get("/v1/snapshot", fields={"source": f"hf://{repo}"})
    checks = [request for request in hub.requests if request.path.endswith("/revision/main")]
    assert len(checks) <= 2 * (1 + (time.monotonic() - began) // 5)
    assert len(hub.requests) == len(checks) + 2  # the listing, and the model's information


def test_the_wait_in_a_429_is_honoured(hub, serve):
    server, cached, other = serve(), add(hub, {"a.bin": b"old"}), add(hub, {"a.bin": b"other"})
    assert server.get(f"/{cached}/resolve/main/a.bin").data == b"old"
    rule = hub.fail(faults.status(429, retry_after=200), times=None, path="/api/*")
    until(lambda: server.get(f"/api/models/{cached}/tree/main") and rule.hits)
    for _ in range(5):
        assert server.get(f"/api/models/{cached}").status == 200
        assert server.get(f"/{cached}/resolve/main/a.bin").data == b"old"
    assert rule.hits == 1
    refused = server.get(f"/{other}/resolve/main/a.bin")
    assert (refused.status, 0 < int(refused.headers["Retry-After"]) <= 200) == (429, True)
    assert rule.hits == 1
