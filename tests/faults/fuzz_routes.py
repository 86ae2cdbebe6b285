"""Fuzz targets that are whole HTTP requests, to a real server or to the endpoint of `run`.

An input is requests with lines of `--` between them: each a method and a target, headers, an empty
line and a body. Both run on threads of this process, so that the fuzzer sees what they cover.
"""

import asyncio
import base64
import contextlib
import hashlib
import itertools
import logging
import os
import re
import socket
import sys
import threading
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError
from blake3 import blake3

import preheat
from preheat import _codec
from preheat._cache.settings import Settings
from preheat._manifest import Block, Manifest
from preheat._origins import parse_source
from preheat._origins.push_messages import BLOCK_HEAD, FileOffer, hashed_file
from preheat._run.endpoint import Endpoint
from preheat._server import links, xet
from preheat._server.app import App
from preheat._server.options import ServerOptions
from preheat._server.service import Service
from tests.faults.fuzz_target import Target
from tests.support import environment, models, wire
from tests.support.hub import Hub
from tests.support.scene import REPO, SOURCE, stack

TENSORS = stack(2, 5000)
WEIGHTS = models.checkpoint(TENSORS)["model.safetensors"]
[GGUF] = models.gguf_llama(1, 32).values()
FILES = {"model.safetensors": WEIGHTS, "config.json": b"{}"}
TOKEN = "write-secret"


class Listener:
    """Where requests go, and what has gone wrong there."""

    def __init__(self, hub, sock):
        self.hub, self.socket, self.crashes = hub, sock, []
        self.host = "{}:{}".format(*sock.getsockname())
        self.values = {"commit": hub.add(REPO, FILES), "gguf": hashlib.sha256(GGUF).hexdigest()}
        """An input's `<name>` stands for one of these."""
        self.headers = {"Host": self.host, "Connection": "close"}

    def send(self, data):
        for name, value in self.values.items():
            data = data.replace(f"<{name}>".encode(), value.encode())
        self.hub.reset()
        for request in data.split(b"\n--\n")[:4]:
            reply = self._exchange(request)
            if self.crashes:
                raise self.crashes.pop()
            assert not reply.startswith(b"HTTP/1.1 500"), reply
            if not re.match(rb"HTTP/1.1 [23]", reply):
                raise preheat.Error(reply[:600])

    def _exchange(self, request):
        head, _, body = request.partition(b"\n\n")
        first, *lines = head.split(b"\n")
        for name, value in (self.headers | {"Content-Length": len(body)}).items():
            if not any(line.startswith(f"{name}:".encode()) for line in lines):
                lines.append(f"{name}: {value}".encode())
        reply = b""
        sock = socket.create_connection(self.socket.getsockname())
        with sock, contextlib.suppress(ConnectionError):
            sock.sendall(b"\r\n".join([first + b" HTTP/1.1", *lines, b"", body]))
            # One that is framed otherwise may rightly be waited for.
            is_framed = not re.search(rb"(?i)content-length|transfer-enc|connection|\r", head)
            while wire.readable(sock, timeout=60 if is_framed else 0.05):
                if not (more := sock.recv(1 << 16)):
                    return reply
                reply += more
            assert not is_framed, f"It hangs, after {reply[:200]}"
        return reply


@contextlib.contextmanager
def listening():
    """In an environment that leads nowhere but to a stand-in hub."""
    closed, port = wire.reserve()
    with closed, Hub() as hub, socket.create_server(("127.0.0.1", 0)) as sock:
        env = environment.isolated(os.environ, Path.cwd(), f"http://127.0.0.1:{port}")
        listener = Listener(hub, sock)

        def on_crash(crash):
            if crash.thread.name.startswith("preheat"):  # the hub's may choke on what is passed on
                listener.crashes.append(crash.exc_value)

        with (
            mock.patch.dict(os.environ, env | {"HF_ENDPOINT": hub.url}, clear=True),
            mock.patch("threading.excepthook", on_crash),
            mock.patch("logging.lastResort", logging.NullHandler()),  # each refusal is logged
        ):
            yield listener


@contextlib.contextmanager
def endpoint():
    with listening() as listener:
        settings = Settings.read(None, None, None, None, None, None)
        url = "http://{}:{}".format(*listener.socket.getsockname())
        with Endpoint(listener.socket, url, None, os.getpid(), settings, quiet=True) as it:
            it.handle_error = lambda *_: listener.crashes.append(sys.exception())
            try:
                yield listener
            finally:
                it.shutdown()


@contextlib.contextmanager
def server():
    """It is offline, so whatever an input names, it asks no one."""
    with listening() as listener, contextlib.closing(asyncio.new_event_loop()) as loop:
        listener.hub.add("org/gguf", {"m-Q8_0.gguf": GGUF, "params": b'{"stop":["a"]}'})
        for source in (SOURCE, "hf://org/gguf"):
            preheat.pull(source, all=True)
        os.environ.update(PREHEAT_OFFLINE="1", PREHEAT_WRITE_TOKEN=TOKEN)
        listener.headers["Authorization"] = f"Bearer {TOKEN}"
        unset = dict.fromkeys(("limit_rate", "cert", "key"))
        unset |= dict.fromkeys(("alias", "allow", "public"), ())
        peers = f"http://{listener.host}"
        service = Service(ServerOptions.read(host="127.0.0.1", port=0, peers=peers, **unset))
        file = hashed_file("model.safetensors", len(WEIGHTS), hashlib.sha256(WEIGHTS).hexdigest())
        pinned = parse_source(f"{SOURCE}@{listener.values['commit']}")
        listener.values |= {
            "key": file.key,
            "xet": xet._hash_of(file),
            "xet-token": links.sign(service, "xet-token", pinned, "", 1 << 32),
            "xet-data": links.sign(service, "xet-data", pinned, file.key, 1 << 32),
        }

        def on_error(record):
            error = record.exc_info and record.exc_info[1]
            if error and not isinstance(error, HttpProcessingError):
                listener.crashes.append(error)

        async def start():
            runner = web.AppRunner(App(service).web, access_log=None, handler_cancellation=True)
            await runner.setup()
            await web.SockSite(runner, listener.socket).start()
            return runner

        runner, log = loop.run_until_complete(start()), logging.getLogger("aiohttp.server")
        log.addFilter(on_error)
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield listener
        finally:
            log.removeFilter(on_error)
            for ending in (service.fetches.stop(everything=True), runner.cleanup()):
                asyncio.run_coroutine_threadsafe(ending, loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


def manifest_of(data):
    """Of a file like `WEIGHTS`: a header, and two tensors."""
    size = len(data)
    spans = itertools.pairwise([0, size - 10_000, size - 5000, size])
    blocks = [Block(start, end - start, blake3(data[start:end]).digest()) for start, end in spans]
    return Manifest(1, size, blocks[0].size, blocks, hashlib.sha256(data).hexdigest())


def push_seeds():
    """Of a model that the server lacks, with one block sent as it is, and one coded."""
    data = models.checkpoint({name: np.zeros_like(it) for name, it in TENSORS.items()})
    [(path, data)] = data.items()
    data = data[:-1] + b"\1"
    sha256, (head, first, second) = (manifest := manifest_of(data)).sha256, manifest.blocks
    manifest = msgspec.json.encode(manifest)
    offer = msgspec.json.encode(FileOffer(msgspec.Raw(manifest), data[: head.size]))
    body = BLOCK_HEAD.pack(first.offset, first.size, False) + bytes(first.size)
    coded = _codec.encode(data[second.offset :], 2)
    body += BLOCK_HEAD.pack(second.offset, len(coded), True) + coded
    files = [{"path": path, "size": len(data), "sha256": sha256}]
    model = msgspec.json.encode({"source": "preheat://a/b", "files": files, "tag": "v", "keep": 1})
    offered = b"PUT /v1/offers?source=preheat://a/b&path=model.safetensors\n\n" + offer
    sent = offered + f"\n--\nPUT /v1/blocks?sha256={sha256}\n\n".encode() + body
    return [
        b"POST /v1/missing\n\n" + model,
        offered,
        sent + b"\n--\nPOST /v1/models\n\n" + model,
        b"POST /v1/models\n\n" + model,
        b"GET /v1/revisions?source=preheat://a/b&brief=1",
        b"GET /v1/wait?source=preheat://a/b@v&after=0",
    ]


PINNED = f"source={SOURCE}@<commit>"
FILE = f"GET /v1/file?{PINNED}&path=model.safetensors&key=<key>\nUser-Agent: preheat"
BASE = f"{(it := manifest_of(WEIGHTS).blocks[1]).offset}:{base64.b64encode(it.digest).decode()}"
PROXIED = 'Forwarded: proto=https;host="[::1]"\nX-Forwarded-Port: 443\nX-Forwarded-Prefix: /a/b'
XET = [
    f"GET /api/models/{REPO}/xet-read-token/main\n{PROXIED}",
    f"HEAD /{REPO}/resolve/main/model.safetensors\nUser-Agent: hf_hub/1.0",
    "GET /xet/v2/reconstructions/<xet>\nAuthorization: Bearer <xet-token>\nRange: bytes=5-99",
    "GET /xet/data/<xet-data>/5-100\nRange: bytes=0-102",
]
OLLAMA = [
    "GET /v2/org/gguf/manifests/latest",
    f"GET /v2/org/gguf/manifests/q8_0\n{PROXIED}",
    "GET /v2/org/gguf/blobs/sha256:<gguf>\nRange: bytes=10-99",
    "GET /v1/ollama-layer?source=hf://org/gguf&digest=sha256:<gguf>",
]
MEMBERS = [
    f'POST /v1/notes?{PINNED}\n\n{{"id":"a","seeks":true,"files":{{"<key>":{{"wants":[[0,9]]}}}}}}',
    f"POST /v1/fetches?{PINNED}\n\n"
    '{"files":{"model.safetensors":{"key":"<key>","ranges":[[0,9]],"whole":false}},"priority":0}',
    f"{FILE}\nRange: bytes=0-9999\nX-Preheat-Frames: all",
    f"{FILE}\nX-Preheat-Frames: deltas\nX-Preheat-Bases: {BASE}\nX-Preheat-Base-Keys: <key>",
    f"GET /v1/manifest?{PINNED}&path=model.safetensors&cached=1&proved=1",
    f"GET /v1/sent?{PINNED}&key=<key>",
]
RUN = [
    f"HEAD /{REPO}/resolve/main/config.json\nAuthorization: Bearer hf_a",
    f"GET /{REPO}/resolve/<commit>/model.safetensors\nRange: bytes=5-\nUser-Agent: curl",
    f"GET /{REPO}/resolve/main/config.json\nRange: bytes=0-0\nIf-Range: a",
    f"GET /api/models/{REPO}/tree/main?recursive=true",
    f"GET /api/models/{REPO}/revision/main\nAccept: a\nAccept: b",
    f"GET /{REPO}\nOrigin: null",
    f"POST /api/models/{REPO}/paths-info/main\n"
    'Content-Type: application/json\n\n{"paths":["config.json"]}',
]
TARGETS = {
    "xet": Target(Listener.send, [it.encode() for it in XET], server),
    "ollama": Target(Listener.send, [it.encode() for it in OLLAMA], server),
    "members": Target(Listener.send, [it.encode() for it in MEMBERS], server),
    "push": Target(Listener.send, push_seeds(), server),
    "run": Target(Listener.send, [it.encode() for it in RUN], endpoint),
}
