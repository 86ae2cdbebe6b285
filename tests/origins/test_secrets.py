"""What is typed reaches no host that it was not meant for, and no message."""

import os
import pickle
import socket
from pathlib import Path

import pytest

import preheat
from tests.origins.helpers import everything_in
from tests.server.helpers import add, llama, serve
from tests.support.models import assert_same, reference

__all__ = ["serve"]
SECRET = "hf_" + "s" * 40


def tokens_seen(hub):
    return {request.headers.get("Authorization") for request in hub.requests}


@pytest.mark.parametrize("name", ["PREHEAT_TOKEN", "PREHEAT_WRITE_TOKEN"])
@pytest.mark.parametrize("given", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "login", "argument"])
def test_a_servers_token_never_goes_to_the_hub(hub, monkeypatch, nowhere, name, given):
    repo = add(hub, llama())
    monkeypatch.setenv(name, SECRET)
    if given == "login":
        save_login(SECRET)
    elif given != "argument":
        monkeypatch.setenv(given, SECRET)
    cache = preheat.Cache(servers=nowhere, hf_token=SECRET if given == "argument" else None)
    with pytest.warns(preheat.PreheatWarning, match="without the server"):
        cache.pull(repo)
    with pytest.raises(preheat.Error):
        cache.pull(add(hub, llama(), private="another"))
    assert tokens_seen(hub) == {None}


def save_login(token):
    (home := Path(os.environ["HF_HOME"])).mkdir(parents=True)
    (home / "token").write_text(token)


def test_the_saved_login_goes_to_the_hub_in_its_place(hub, monkeypatch):
    save_login("mine")
    for name in ("PREHEAT_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, SECRET)
    preheat.pull(add(hub, llama(), private="mine"))
    assert tokens_seen(hub) == {"Bearer mine"}


def test_a_server_at_the_hubs_endpoint_gets_its_token_and_keeps_it(hub, serve, monkeypatch):
    repo = add(hub, files := llama())
    for name in ("PREHEAT_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("HF_ENDPOINT", serve(PREHEAT_TOKEN=SECRET).url)
    assert_same(preheat.load(repo, framework="numpy"), reference(files))
    assert tokens_seen(hub) == {None}


@pytest.fixture
def no_look_up(monkeypatch):
    """The misread host is never asked for, even where the guard is broken."""

    def look_up(host, *_, **__):
        pytest.fail(f"{host} was taken for a host")

    monkeypatch.setattr("socket.getaddrinfo", look_up)


LOGINS = ["me:987/654", "me:987?654", "me:987#654", "me:/987654", "me:9@87/654"]


@pytest.mark.parametrize("login", LOGINS)
@pytest.mark.parametrize("scheme", ["https://", "http:/", "hf://", "preheat://", "s3://", ""])
def test_a_password_that_reads_as_a_port_is_refused_unseen(no_look_up, scheme, login):
    with pytest.raises(preheat.UsageError) as caught:
        preheat.load(f"{scheme}{login}@host.test/m.safetensors")
    assert "654" not in everything_in(caught.value)
    assert not list(Path(os.environ["PREHEAT_CACHE"]).glob("records/*"))


@pytest.mark.parametrize("name", ["HF_ENDPOINT", "HTTP_PROXY", "PREHEAT_SERVERS"])
def test_nor_is_one_in_a_setting(no_look_up, monkeypatch, name):
    monkeypatch.setenv("HF_ENDPOINT", "http://hub.test")
    monkeypatch.setenv(name, "http://me:987/654@host.test")
    with pytest.raises(preheat.UsageError) as caught:
        preheat.pull("org/name")
    assert "987" not in everything_in(caught.value)


def test_an_encoded_password_and_an_at_sign_in_a_path_work(hub):
    files = llama()
    repo = add(hub, {f"v@1/{path}": data for path, data in files.items()})
    url = f"{hub.plain_url(repo)}/v@1/model.safetensors"
    for form in (url, url.replace("@", "%40").replace("://", "://me:987%2F654@")):
        assert_same(preheat.load(form, framework="numpy"), reference(files))
    assert "Basic bWU6OTg3LzY1NA==" in tokens_seen(hub)


@pytest.mark.parametrize(
    "path",
    ["missing.safetensors", "dir/missing.safetensors", "dir/m@1.gguf", "./dir/no", Path("a/b/c")],
)
def test_a_missing_file_is_the_systems_error_too_and_costs_no_request(
    hub, tmp_path, monkeypatch, path
):
    monkeypatch.chdir(tmp_path)
    for call in (preheat.open, preheat.load):
        with pytest.raises(FileNotFoundError, match=f"{Path(path).name} does not exist") as caught:
            call(path)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), preheat.NotFoundError)
    assert hub.requests == []


def test_a_cached_url_that_reads_as_a_password_can_be_listed_and_removed(hub, cache, monkeypatch):
    repo = add(hub, {f"v@1/{path}": data for path, data in llama().items()})
    url = f"{hub.plain_url(repo)}/v@1/model.safetensors".replace("127.0.0.1", "named.test")
    look_up = socket.getaddrinfo
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))
        patch.setattr("preheat._origins.parsing.may_misread_password", lambda url: False)
        cache.pull(url)
    [model] = cache.list()
    assert (model.source, model.complete) == (url.replace("@", "%40"), True)
    assert cache.remove(model.source.removesuffix("model.safetensors")) > 0
