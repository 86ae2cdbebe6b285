"""A program under `preheat run` trusts its own endpoint and what it trusted before: no other."""

import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme

from preheat._system.settings import BUNDLE_SETTINGS
from tests.run.helpers import WEIGHTS_FILE, python, running
from tests.support import models
from tests.support.scene import REPO, add, stack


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


def test_the_users_authorities_stay_and_no_key_is_left_on_the_disk(cli, tmp_path, monkeypatch):
    for name in (*BUNDLE_SETTINGS, "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    in_file, in_folder = trustme.CA(), trustme.CA()
    (named := tmp_path / "ca.pem").write_bytes(
        in_file.private_key_pem.bytes() + in_file.cert_pem.bytes()
    )
    (folder := tmp_path / "certs").mkdir()
    in_folder.cert_pem.write_to_path(folder / "0123abcd.0")
    (scratch := tmp_path / "scratch").mkdir()
    with running(cli, REQUESTS_CA_BUNDLE=named, SSL_CERT_DIR=folder, TMPDIR=scratch) as endpoint:
        assert [path for path in scratch.rglob("*") if path.is_file()] == [Path(endpoint.bundle)]
        data = Path(endpoint.bundle).read_bytes()
    assert data.startswith(in_file.cert_pem.bytes() + in_folder.cert_pem.bytes())
    assert (data.count(b"BEGIN"), data.count(b"BEGIN CERTIFICATE")) == (3, 3)
    with running(cli) as endpoint:
        assert len(endpoint.tls.get_ca_certs()) > 100
