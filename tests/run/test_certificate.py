"""A program under `preheat run` trusts its own endpoint and what it trusted before: no other."""

import json
import re
import sys
from urllib.parse import urlsplit

import certifi
import pytest
import trustme

from preheat._system.settings import BUNDLE_SETTINGS
from tests.run.helpers import WEIGHTS_FILE, python, running
from tests.support import models
from tests.support.scene import REPO, add, stack

SETTINGS = (*BUNDLE_SETTINGS, "NODE_EXTRA_CA_CERTS")


@pytest.mark.parametrize(("flags", "tokens"), [([], []), (["--no-tls"], ["Bearer hf_mine"])])
def test_whoever_has_the_port_on_another_machine_is_sent_no_token(cli, hub, flags, tokens):
    """The stranger is another run, which passes on to the hub all that reaches it."""
    with running(cli, *flags) as stranger:
        elsewhere = f'HF_ENDPOINT="${{HF_ENDPOINT%:*}}:{urlsplit(stranger.url).port}" exec "$@"'
        cli("run", *flags, "sh", "-c", elsewhere, "-", *python("hf.whoami('hf_mine')"))
    assert [request.headers["Authorization"] for request in hub.requests] == tokens
    assert ("use `preheat run --no-tls`" in stranger.stderr) == (not flags)


def test_the_usual_clients_trust_it(cli, hub, tmp_path):
    add(hub, stack())
    script = f"""
import asyncio, os, subprocess, aiohttp, hf_transfer, requests
os.chdir({str(tmp_path)!r})
url = os.environ["HF_ENDPOINT"] + "/{REPO}/resolve/main/{WEIGHTS_FILE}"
async def get():
    async with aiohttp.request("GET", url) as reply:
        return await reply.read()
open("aiohttp.got", "wb").write(asyncio.run(get()))
open("requests.got", "wb").write(requests.get(url).content)
subprocess.run(["curl", "-fsS", url, "-o", "curl.got"], check=True)
hf_transfer.download(url, "hf_transfer.got", 2, 1 << 20)
"""
    cli("run", sys.executable, "-c", script, check=True)
    right = models.checkpoint(stack())[WEIGHTS_FILE]
    assert [path.read_bytes() == right for path in tmp_path.glob("*.got")] == [True] * 4


def trusted(cli, **env):
    """Under `run`, the certificates in each setting's bundle, and in those that Preheat uses."""
    script = f"""
import json, os
from preheat._system.settings import ca_bundles
read = lambda path: open(path).read()
found = {{name: read(os.environ[name]) for name in {SETTINGS}}}
print(json.dumps(found | {{"preheat": "".join(map(read, filter(os.path.isfile, ca_bundles())))}}))
"""
    env = dict.fromkeys((*SETTINGS, "SSL_CERT_DIR"), "") | env
    found = json.loads(cli("run", sys.executable, "-c", script, env=env, check=True).stdout)
    assert not any("PRIVATE KEY" in text for text in found.values())
    return {name: pems(text) for name, text in found.items()}


def pems(text):
    return set(re.findall(r"-----BEGIN CERTIFICATE-----([^-]+)", text))


def test_each_client_trusts_what_it_did_before(cli, tmp_path):
    mine = trustme.CA()
    (named := tmp_path / "ca.pem").write_bytes(mine.private_key_pem.bytes() + mine.cert_pem.bytes())
    private, public = pems(named.read_text()), pems(certifi.contents())
    found = trusted(cli, SSL_CERT_FILE=named, NODE_EXTRA_CA_CERTS=named)
    [runs] = found["SSL_CERT_FILE"] - private
    for name in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "preheat"):
        assert found[name] == private | {runs}
    assert found["REQUESTS_CA_BUNDLE"] - private == found["REQUESTS_CA_BUNDLE"] >= public | {runs}

    named.rename(tmp_path / "0123abcd.0")
    found = trusted(cli, SSL_CERT_DIR=tmp_path)
    assert found["SSL_CERT_FILE"] > public | private
    assert (len(found["NODE_EXTRA_CA_CERTS"]), found["preheat"]) == (1, set())


def test_its_key_is_on_no_disk(cli, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with running(cli, TMPDIR=scratch):
        left = [path.read_text() for path in scratch.rglob("*") if path.is_file()]
    assert {("CERTIFICATE" in text, "PRIVATE KEY" in text) for text in left} == {(True, False)}
