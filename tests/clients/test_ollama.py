"""The real ollama, through a real server."""

import hashlib
import os
import subprocess
from functools import partial

import pytest
import urllib3

from tests.deploy.patience import patient
from tests.llama.models import tensors_of, write_model
from tests.server.helpers import ProxyNginx, add, serve, shared_server, together, until
from tests.server.test_chat_template import CHATS, prompt_for, real_templates
from tests.server.test_fleet import with_peers
from tests.support import faults, models, namespace, tools

__all__ = ["serve"]
pair, hub, server = shared_server()
TOKEN = "hf_" + "s3cr" * 10
NAME = "tiny-Q8_0.gguf"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Ollama(tools.Daemon):
    def __init__(self, folder):
        assert namespace.is_inside()
        super().__init__(folder)
        self._program = tools.require("ollama")
        self._env = {"OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1", "HOME": str(self.folder)}
        self.launch([self._program, "serve"], **self._env)

    def run(self, *arguments):
        return subprocess.run(
            [self._program, *arguments], env=self._env, capture_output=True, text=True
        )

    def pull(self, server, name):
        """The name that it has here, or else an error with ollama's words."""
        name = f"{server.url.removeprefix('http://')}/{name}"
        if (done := self.run("pull", "--insecure", name)).returncode:
            raise ConnectionError(done.stderr.rpartition("Error: ")[2])
        return name

    def call(self, route, **body):
        reply = urllib3.request("POST", f"{self.url}/api/{route}", json=body, timeout=150)
        assert reply.status == 200, reply.data
        return reply.json()

    def chat(self, name, messages, **more):
        options = {"temperature": 0, "num_predict": 8, "num_thread": 1}
        return self.call(
            "chat", model=name, messages=messages, stream=False, options=options, **more
        )

    def blobs(self):
        return set((self.folder / ".ollama" / "models" / "blobs").iterdir())

    def blob(self, data):
        return self.folder / ".ollama/models/blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as ollama:
        yield ollama


@pytest.fixture
def weights(tmp_path):
    """`weights()` is a new model that ollama runs, as bytes."""

    def make(template=CHATML, **options):
        options = {"seed": int.from_bytes(os.urandom(4)), "layers": 2, "hidden": 512} | options
        ids = {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}
        metadata = ids | {"tokenizer.chat_template": template}
        return write_model(tmp_path / os.urandom(4).hex(), metadata=metadata, **options)

    return make


def assert_read_once(hub, *files):
    """The read of a header goes a little past its end."""
    assert 1 <= hub.sent(".gguf") / sum(map(len, files)) < 1.01


def test_cold_and_warm_pulls_cost_one_origin_read(hub, server, ollama, weights):
    data, other = weights().read_bytes(), weights().read_bytes()
    repo = add(hub, {NAME: data, "tiny-Q4_K_M.gguf": other})
    missed = partial(server.metric, "preheat_served_bytes_total", result="miss")
    before = missed()
    for tag in ("Q8_0", "q8_0"):
        ollama.pull(server, f"{repo}:{tag}")
        assert ollama.blob(data).read_bytes() == data
        ollama.blob(data).unlink()
        until(lambda: missed() - before == len(data))
    assert_read_once(hub, data)

    shown = ollama.call("show", model=ollama.pull(server, repo))
    assert ollama.blob(other).read_bytes() == other
    assert shown["details"]["family"] == "llama"
    assert shown["parameters"].split() == ["stop", '"<|im_end|>"']
    with pytest.raises(ConnectionError, match="Use one of these: Q4_K_M, Q8_0"):
        ollama.pull(server, f"{repo}:Q2_K")


@pytest.mark.parametrize("is_over_budget", [False, True])
def test_a_flipped_byte_never_reaches_ollama(hub, server, serve, ollama, weights, is_over_budget):
    """One in the template would pass ollama's check, since its digest is the server's own."""
    server = serve(PREHEAT_MAX_SIZE="100kB") if is_over_budget else server
    data = weights().read_bytes()
    flip = hub.fail(faults.flip(), at=data.index(b"im_start"))
    name = ollama.pull(server, f"{add(hub, {NAME: data})}:Q8_0")
    assert flip.hits
    assert ollama.blob(data).read_bytes() == data
    assert ollama.call("show", model=name)["template"].count("<|im_start|>") == 6

    before, data = ollama.blobs(), weights().read_bytes()
    hub.fail(faults.flip(), at=len(data) - 1000, times=None)
    with pytest.raises(ConnectionError, match="damaged"):
        ollama.pull(server, f"{add(hub, {NAME: data})}:Q8_0")
    assert ollama.blobs() == before


def test_a_split_model_comes_as_one_and_answers_alike(hub, server, ollama, weights):
    whole, first = weights(seed=7), weights(seed=7, parts=3)
    parts = {f"F16/{name}": data for name, data in models.read(first.parent).items()}
    repo, before = add(hub, {NAME: whole, **parts}), ollama.blobs()
    joined = ollama.pull(server, f"{repo}:F16")
    blob = max(ollama.blobs() - before, key=lambda path: path.stat().st_size)
    assert tensors_of(blob) == tensors_of(whole)
    assert_read_once(hub, *parts.values())

    answers = [ollama.chat(it, CHATS[0]) for it in (joined, ollama.pull(server, f"{repo}:Q8_0"))]
    assert answers[0]["eval_count"] == 8
    assert answers[0]["message"] == answers[1]["message"]


def test_ollama_builds_the_prompt_that_the_models_own_template_would(hub, server, ollama, weights):
    names = "Qwen-Qwen2.5-7B-Instruct", "microsoft-Phi-3.5-mini-instruct"
    odd = "{{ bos_token }}{{ '{{ .Nope }} {' }}" + CHATML
    templates = [*(real_templates()[name] for name in names), odd]
    repos = [add(hub, {NAME: weights(template)}) for template in templates]
    pulled = together(lambda repo: ollama.pull(server, repo), repos)  # a blob takes it a second
    for template, name in zip(templates, pulled, strict=True):
        for chat in CHATS:
            info = ollama.chat(name, chat, _debug_render_only=True)["_debug_info"]
            assert info["rendered_template"] == prompt_for(template, chat).removeprefix("<s>")


def test_a_projector_and_the_repos_own_settings(hub, server, ollama, weights):
    projectors = {
        f"mmproj-{kind}.gguf": models.gguf_llama(seed=seed)["model.gguf"]
        for seed, kind in enumerate(("F32", "F16"))
    }
    texts = {"template": b"Q: {{ .Prompt }}", "system": b"Be brief.", "params": b'{"top_k": 3}'}
    name = ollama.pull(server, add(hub, {NAME: weights(), **projectors, **texts}))
    shown = ollama.call("show", model=name)
    assert "vision" in shown["capabilities"]
    assert [ollama.blob(data).exists() for data in projectors.values()] == [False, True]
    assert (shown["template"], shown["system"]) == ("Q: {{ .Prompt }}", "Be brief.")
    assert shown["parameters"].split() == ["top_k", "3"]


def test_with_a_token_a_listed_key_may_pull_from_any_peer(hub, serve, ollama, weights, tmp_path):
    """The manifest comes from one server, and the blobs from the other."""
    (keys := tmp_path / "keys").touch()
    env = {"PREHEAT_TOKEN": TOKEN, "PREHEAT_OLLAMA_KEYS": keys, **patient(tmp_path)}
    first, second = with_peers(serve, [[0, 1]] * 2, **env)
    repo = add(hub, {NAME: (data := weights().read_bytes())})
    blobs = "proxy_set_header Host $http_host;"
    blobs += f"location ~ /(blobs|data)/ {{ proxy_pass {second.url}; }}"
    with ProxyNginx(tmp_path / "nginx", first.url, blobs) as proxy:
        key = (ollama.folder / ".ollama" / "id_ed25519.pub").read_text()
        keys.write_text(f"http://elsewhere:7070 {key}")
        with pytest.raises(ConnectionError, match=f"the line: {proxy.url} ssh-ed25519 "):
            ollama.pull(proxy, repo)
        assert not hub.requests
        keys.write_text(f"# the lab\n{proxy.url} {key.strip()} ada's laptop\n")
        ollama.pull(proxy, repo)
    assert ollama.blob(data).read_bytes() == data
    assert_read_once(hub, data)


def test_an_alias_whose_hash_is_not_published(hub, serve, ollama, weights):
    repo = add(hub, {"model.gguf": (data := weights().read_bytes())})
    server = serve("--alias", f"acme={hub.plain_url(repo).removesuffix('files')}")
    ollama.pull(server, "acme/files")
    assert ollama.blob(data).read_bytes() == data
    assert_read_once(hub, data)
