"""Fuzz targets for what Xet's and ollama's routes read. See tests/faults/fuzz_targets.py."""

import base64
import contextlib
import json

from aiohttp.test_utils import make_mocked_request

import preheat
from preheat._formats import gguf
from preheat._formats.gguf_parts import FileRun, join_parts
from preheat._server import chat_template, links, ollama_login, xet
from preheat._server.ollama_models import choose_files
from preheat._server.replies import Refusal

REQUEST = make_mocked_request("GET", "/")
HEADERS = ("Host", "Forwarded", *(f"X-Forwarded-{it}" for it in ("Proto", "Port", "Prefix")))
GRANT = json.dumps(["xet-data", "hf://org/name@" + "ab" * 20, "key", 1 << 31]).encode()
SIGNED = b":".join(map(base64.b64encode, (b"\0\0\0\x0bssh-ed25519\0\0\0 " + bytes(32), bytes(64))))
REQUESTS = [
    *(GRANT, SIGNED, b"0-16777216"),
    b'cache:81\nproto=https;host="[::1]"\nhttps\n443\n/a/b',
    b"q4_k_m\nm-Q4_K_M.gguf\nmmproj-F16.gguf\nQ8_0/m-00001-of-00001.gguf\ntemplate",
    b"<s>QxUxQ{\nQxSxQ QxUxQ\nQxUxQ:QxAxQ</s>\nQxUxQ:QxAxQ</s>QxNxQ",
]


def request(data):
    text = data.decode(errors="surrogateescape")  # as aiohttp gives a header
    lines = text.split("\n")
    for grant in (text, base64.urlsafe_b64encode(data).decode()):
        links.read_grant(grant)
    ollama_login.signer(text, text)
    ollama_login.lists(data, "http://cache ssh-ed25519 AAAA")
    chat_template.read_format(lines)
    with contextlib.suppress(Refusal):
        start, end = xet.term_span(text, 1 << 30)
        assert 0 <= start < end <= 1 << 30
    with contextlib.suppress(Refusal):
        headers = dict(zip(HEADERS, data.decode(errors="replace").split("\n"), strict=False))
        url = links.own_url(REQUEST.clone(headers=headers))
        assert url.isascii()
        assert not set(url) & set(' "\\\r\n?#@')
    with contextlib.suppress(preheat.Error):
        assert set(choose_files(lines[1:], lines[0], "org/name").weights) <= set(lines)


def joined(data):
    """Any file that parses is one part of a whole, which has the same tensors."""

    def tensors(data):
        parsed = gguf.parse("m.gguf", len(data), lambda _: data)
        gguf.token_text(parsed, "eos")
        found = parsed.header.tensors
        return parsed, {it.name: data[it.offset : it.offset + it.size] for it in found if it.raw}

    parsed, before = tensors(data)
    runs = join_parts({"m.gguf": parsed})
    whole = b"".join(data[it.start : it.end] if isinstance(it, FileRun) else it for it in runs)
    assert tensors(whole)[1].items() >= before.items()
