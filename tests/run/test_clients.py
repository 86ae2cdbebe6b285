"""Real clients under `preheat run`."""

import subprocess
import sys

import huggingface_hub
import pytest

import preheat
from tests.run.helpers import WEIGHTS_FILE, hub_cache, is_shared, python, snapshot
from tests.support import faults, models, tools
from tests.support.preheat_server import PreheatServer
from tests.support.scene import REPO, SOURCE, WEIGHTS, add, damage, size_of, stack
from tests.support.wire import Reply

# It fails if the client writes weights itself.
BY_LINKS_ALONE = """
from huggingface_hub import file_download
http_get = file_download.http_get
def only_small(url, *args, **kwargs):
    assert not url.endswith(".safetensors")
    return http_get(url, *args, **kwargs)
file_download.http_get = only_small
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the link comes afterwards")
def test_a_download_gets_links_and_a_look_gets_nothing(cli, hub, cache):
    hub.redirect, hub.page_size = True, 2
    hub.add(REPO, files := models.llama(width=128, shards=2) | {"empty": b"", "a/b c.txt": b"x"})
    hub.add("org/other", models.checkpoint(stack()))
    looks = f"""
assert hf.file_exists("org/other", "{WEIGHTS_FILE}") and not hf.file_exists("org/other", "no")
assert hf.snapshot_download("org/other", dry_run=True)[-1].will_download
assert hf.get_safetensors_metadata("org/other").weight_map
"""
    cli("run", *python(looks + BY_LINKS_ALONE + "hf.snapshot_download(REPO)"), check=True)
    assert models.read(snapshot()) == files
    assert all(map(is_shared, snapshot().glob(f"*{WEIGHTS}")))
    [model] = [model for model in cache.list() if model.source == SOURCE]
    assert (model.complete, model.shared > 0.95 * model.size) == (True, True)
    assert sum(r.sent for r in hub.requests if r.path.startswith("/org/other/")) < 200_000


def test_a_cache_that_the_script_chooses_has_links_too(cli, hub, tmp_path):
    add(hub, stack())
    mine, local = tmp_path / "mine", tmp_path / "local"
    get = f"hf.hf_hub_download(REPO, '{WEIGHTS_FILE}', "
    script = f"{get} local_dir='{local}'); {get} cache_dir='{mine}')"
    cli("run", *python(f"{script}; {get} cache_dir='{mine}', force_download=True)"), check=True)
    assert is_shared(snapshot(mine) / WEIGHTS_FILE)
    assert (local / WEIGHTS_FILE).read_bytes() == (snapshot(mine) / WEIGHTS_FILE).read_bytes()
    assert hub.sent(WEIGHTS) < 1.1 * size_of(stack())


def test_llama_cpp_downloads_through_it(cli, hub):
    program = tools.require("llama-completion", "llama.cpp is not built")
    hub.add(REPO, {"m-Q8_0.gguf": (data := next(iter(models.gguf_llama().values())))})
    cli("run", program, "-hf", f"{REPO}:Q8_0", "-p", "a", "-n", "1")
    assert is_shared(path := snapshot() / "m-Q8_0.gguf")
    assert path.read_bytes() == data


def test_a_token_given_in_code_opens_a_gated_model_and_reaches_only_the_hub(cli, hub):
    hub.redirect = True
    hub.add(REPO, models.checkpoint(stack()), gated="hf_code")
    script = f"""
try:
    hf.hf_hub_download(REPO, "{WEIGHTS_FILE}", token=False)
except hf.errors.GatedRepoError:
    print("gated")
hf.hf_hub_download(REPO, "{WEIGHTS_FILE}", token="hf_code")
"""
    assert cli("run", *python(script), env={"HF_TOKEN": "hf_saved"}, check=True).stdout == "gated\n"
    assert is_shared(snapshot() / WEIGHTS_FILE)
    sent = {(request.port, request.headers.get("Authorization")) for request in hub.requests}
    assert sent == {("hub", None), ("hub", "Bearer hf_code"), ("cdn", None)}


def test_wrong_bytes_from_the_hub_reach_no_cache(cli, hub):
    add(hub, stack())
    hub.fail(faults.flip(), path=f"*{WEIGHTS}", at=2_000_000, times=None)
    done = cli("run", *python(f"hf.hf_hub_download(REPO, '{WEIGHTS_FILE}')"))
    assert (done.returncode, "SHA-256" in done.stderr) == (1, True)
    assert not [path for path in hub_cache().glob("*/blobs/*") if path.stat().st_size]


def test_weights_that_were_written_to_in_the_hubs_cache_are_not_used_again(cli, hub):
    hub.add(REPO, files := models.checkpoint(stack()))
    cli("pull", SOURCE, "--hf-cache", check=True)
    damage(snapshot() / WEIGHTS_FILE, 2_000_000)
    done = cli("run", *python("hf.snapshot_download(REPO)"), check=True)
    assert "damaged or edited" in done.stderr
    assert models.read(snapshot()) == files


def test_a_listing_that_the_client_kept_does_not_lead_it_round_preheat(cli, hub):
    add(hub, stack())
    subprocess.run(python("hf.snapshot_download(REPO, allow_patterns='none')"), check=True)
    [listing] = hub_cache().glob("*/trees/*.json")
    named = f'"xet_hash": "{"a" * 64}", "lfs_size"'
    listing.write_text(listing.read_text().replace('"lfs_size"', named))
    # The stand-in gives no Xet token, so hf_xet is never started.
    cli("run", *python("hf.snapshot_download(REPO)"), check=True)
    assert is_shared(snapshot() / WEIGHTS_FILE)


def test_uploads_datasets_search_and_whoami_reach_the_hub(cli, hub):
    add(hub, stack(), "org/data")
    home, commit = hub.url.replace("127.0.0.1", "localhost"), "c" * 40
    about = {"X-Repo-Commit": commit, "ETag": '"e"'}
    replies = {
        "/api/whoami-v2": Reply.json({"name": "me"}),
        "/api/models": Reply.json([{"id": REPO}]),
        "/api/repos/create": Reply.json({"url": f"{home}/me/new"}),
        "*/preupload/main": Reply.json(
            {"files": [{"path": "a", "uploadMode": "regular", "shouldIgnore": False}]}
        ),
        "*/commit/main": Reply.json(
            {"commitUrl": f"{home}/me/new/commit/{commit}", "commitOid": commit}
        ),
        "/datasets/*/rows": Reply(307, {"Location": f"{home}/moved"}),
        "/moved": Reply(200, about, b"1,2"),
    }
    for path, reply in replies.items():
        hub.fail(lambda *_, reply=reply: reply, path=path, method=None, times=None)
    script = """
print(hf.whoami()["name"], [model.id for model in hf.list_models(search="m")])
print(hf.create_repo("me/new").repo_id)
print(hf.upload_file(path_or_fileobj=b"hello", path_in_repo="a", repo_id="me/new").oid)
print(open(hf.hf_hub_download("org/data", "rows", repo_type="dataset")).read())
"""
    env = {"HF_ENDPOINT": home, "HF_TOKEN": "hf_mine", "HF_HUB_DISABLE_XET": 1}
    done = cli("run", *python(script), env=env, check=True)
    assert done.stdout.splitlines() == [f"me ['{REPO}']", "me/new", commit, "1,2"]
    asked = [r for r in hub.requests if r.path.endswith(("/commit/main", "/moved"))]
    assert b"aGVsbG8=" in asked[0].body
    assert {request.headers["Authorization"] for request in asked} == {"Bearer hf_mine"}


def test_a_node_with_no_way_to_the_hub_gets_all_from_its_server(cli, hub, nowhere, tmp_path):
    hub.add(REPO, files := models.llama(width=128, shards=2) | {"a/b.txt": b"x"})
    with PreheatServer(tmp_path / "server") as server:
        env = {"HF_ENDPOINT": nowhere, "PREHEAT_SERVERS": server.url}
        cli("run", *python("hf.snapshot_download(REPO)"), env=env, check=True)
    assert models.read(snapshot()) == files


def test_what_preheat_has_cached_is_given_with_the_hub_down(cli, hub):
    hub.add(REPO, files := models.checkpoint(stack()))
    preheat.pull(SOURCE)
    hub.down()
    cli("run", *python("hf.snapshot_download(REPO)"), check=True)
    assert models.read(snapshot()) == files


@pytest.mark.parametrize("is_preheats_later", [False, True])
def test_with_the_hub_down_the_later_of_the_two_caches_counts(cli, hub, is_preheats_later):
    ways = [lambda: preheat.pull(SOURCE), lambda: huggingface_hub.snapshot_download(REPO)]
    for seed, download in enumerate(reversed(ways) if is_preheats_later else ways):
        commit = hub.add(REPO, files := models.checkpoint(stack(seed=seed)))
        download()
    hub.down()
    script = f"print(hf.hf_hub_download(REPO, '{WEIGHTS_FILE}'), hf.snapshot_download(REPO))"
    assert cli("run", *python(script), check=True).stdout.count(commit) == 2
    assert models.read(snapshot()) == files
