"""A page in headless Chromium that has both the module and the real WebLLM."""

import contextlib
import hashlib
import json
import shlex
import tempfile
from importlib.resources import files as resources
from pathlib import Path

import numpy as np
import pytest

from tests.support import models, namespace, tools
from tests.support.wire import Reply

WEBLLM = tools.TOOLS / "webllm/node_modules/@mlc-ai/web-llm/lib/index.js"
MODULE = resources("preheat") / "_server/static/preheat.js"
REPO = "org/tiny-MLC"
SHARD = 200_000
INSECURE_HOST = "insecure.test"

both_backends = pytest.mark.parametrize("site", ["cache", "indexeddb"], indirect=True)

# WebLLM's engine needs WebGPU and a compiled model. These are the calls it reads its cache with.
READ = """async ([scope, url, cacheType]) => {
    const {tvmjs} = await import("/webllm.js");
    const cache = tvmjs.createArtifactCache(scope, {cacheType});
    if (url.endsWith("-cache.json")) return cache.fetchWithCache(url, "json");
    const bytes = await cache.fetchWithCache(url, "arraybuffer");
    return [...new Uint8Array(await crypto.subtle.digest("SHA-256", bytes))];
}"""
START = """async ([module, name, args, options]) => {
    const preheat = await import(module);
    Object.assign(window, {stopper: new AbortController(), updates: []});
    options = {...options, signal: stopper.signal, onProgress: (update) => updates.push(update)};
    if (name === "addFiles") args.push(document.querySelector("input").files);
    if (options.directory) options.directory = await navigator.storage.getDirectory();
    const kind = (error) => (error instanceof preheat.PreheatError ? error.code : error.name);
    window.outcome = preheat[name](...args, options).then(
        (value) => ({value}),
        (error) => ({error: [kind(error), error.message]}),
    );
}"""


def require_programs():
    """Returns Chromium's path."""
    tools.require(WEBLLM.exists(), "WebLLM is not installed: run scripts/tools webllm")
    return tools.require("chromium")


@contextlib.contextmanager
def launch(host=None):
    """Chromium, in this process's namespace or on a `host` of a bridge."""
    if not (host or namespace.is_inside()):
        raise RuntimeError(
            "Chromium is started where there is only loopback. Run the whole of tests/browser, "
            "or put `python -m tests.support.namespace` before your command."
        )
    from playwright.sync_api import sync_playwright

    rules = f"MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    flags = [f"--host-resolver-rules={rules}", "--no-proxy-server", "--disable-quic"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
    program = require_programs()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        if host:
            script = f'#!/bin/sh\nexec {shlex.join([*host.prefix, program])} "$@"\n'
            (program := Path(folder, "chromium")).write_text(script)
            program.chmod(0o700)
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        with contextlib.closing(browser):
            yield browser


def model(seed=0, shards=3, size=SHARD, **options):
    random = np.random.default_rng(seed)
    tensors = {f"layers.{n}.w": random.integers(0, 256, size, np.uint8) for n in range(shards)}
    return models.mlc_files(tensors, shards, **options) | {"tokenizer.json": b'{"v": %d}' % seed}


def without_hashes(request, reply):
    """A fault for a listing: it is now as a bucket's model has it."""
    rows = json.loads(reply.body)
    return Reply.json([{key: row[key] for key in ("type", "path", "size")} for row in rows])


class Failure(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")


class Site:
    def __init__(self, page, hub, backend):
        self.page, self.hub, self.backend = page, hub, backend
        self.server = hub.url
        self.serve("/page", "text/html", lambda: b"<!doctype html><input type=file multiple>")
        self.serve("/preheat.js", "text/javascript", MODULE.read_bytes)
        exported = b"\nexport { libExports$2 as tvmjs };"
        self.serve("/webllm.js", "text/javascript", lambda: WEBLLM.read_bytes() + exported)
        self.devtools = page.context.new_cdp_session(page)
        page.goto(f"{hub.url}/page")

    def close(self):
        """A later test may get the same port, and so the same storage."""
        self.page.evaluate("window.stopper?.abort(), window.outcome")
        everything = {"origin": self.hub.url, "storageTypes": "all"}
        self.devtools.send("Storage.clearDataForOrigin", everything)
        self.devtools.detach()

    def set_quota(self, size):
        limit = {} if size is None else {"quotaSize": size}
        self.devtools.send("Storage.overrideQuotaForOrigin", {"origin": self.hub.url} | limit)

    def serve(self, path, kind, read):
        reply = lambda *_: Reply(200, {"Content-Type": kind}, read())  # noqa: E731
        self.hub.fail(reply, path=path, times=None)

    def folder(self, repo=REPO):
        return f"{self.server}/{repo}/resolve/main/"

    def start(self, name, *args, **options):
        options = {"cacheBackend": self.backend} | options
        self.page.evaluate(START, [f"{self.server}/preheat.js", name, list(args), options])

    def finish(self):
        outcome = self.page.evaluate("outcome")
        if "error" in outcome:
            raise Failure(*outcome["error"])
        return outcome["value"]

    def __call__(self, name, *args, **options):
        """Call one of the module's functions."""
        self.start(name, *args, **options)
        return self.finish()

    def wait_for_progress(self, fetched):
        self.page.wait_for_function(f"updates.at(-1)?.fetched >= {fetched}")

    def add_files(self, files, **options):
        picked = [{"name": name, "mimeType": "x/y", "buffer": data} for name, data in files.items()]
        self.page.set_input_files("input", picked)
        return self("addFiles", REPO, **options)

    def webllm(self, call, repo=REPO, library="unused"):
        """Evaluate `call`, in which `config` is an app's config with the model `id`."""
        record = {"model_id": "id", "model": f"{self.server}/{repo}", "model_lib": library}
        script = f"async (config) => {{ const webllm = await import('/webllm.js'); return {call} }}"
        return self.page.evaluate(script, {"cacheBackend": self.backend, "model_list": [record]})

    def webllm_has(self, repo=REPO):
        return self.webllm("webllm.hasModelInCache('id', config)", repo)

    def webllm_reads(self, files, repo=REPO):
        """Whether WebLLM gets these very files. It fetches what its cache lacks."""

        def reads(name, data):
            scope = "webllm/config" if name.startswith("mlc-") else "webllm/model"
            got = self.page.evaluate(READ, [scope, self.folder(repo) + name, self.backend])
            is_index = name.endswith("-cache.json")
            return got == (json.loads(data) if is_index else list(hashlib.sha256(data).digest()))

        results = [reads(name, data) for name, data in files.items()]
        return all(results)

    def holds(self, files, repo=REPO):
        """Whether WebLLM finds these very files in its cache, with no request to the server."""
        asked = []
        self.page.on("request", note := lambda request: asked.append(request.url))
        found = self.webllm_has(repo) and self.webllm_reads(files, repo)
        self.page.remove_listener("request", note)
        return found and not any("/resolve/" in url for url in asked)
