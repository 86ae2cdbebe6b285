"""What a server may be started with, and on which addresses."""

import sys
from pathlib import Path

import pytest

import preheat
from preheat._origins import parse_source
from preheat._server.options import ServerOptions
from preheat._server.origins import aliased
from tests.support import namespace

ROOT = Path(__file__).parents[2]
ELSEWHERE = """
import subprocess, sys
from tests.support import tools
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer
subprocess.run([tools.find("ip"), "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
flags = "--host", "0.0.0.0", "--public", "open/*"
with Hub() as hub, PreheatServer(sys.argv[1], *flags, env={"HF_ENDPOINT": hub.url}) as server:
    for repo in ("open/a", "closed/a"):
        hub.add(repo, {"a.bin": b"a"})
    for host in ("192.0.2.1", "127.0.0.1"):
        server.url = f"http://{host}:{server.port}"
        for path in ("/open/a/resolve/main/a.bin", "/closed/a/resolve/main/a.bin", "/api/models/b"):
            print(server.get(path, headers={"Host": "localhost"}).status)
"""


def options(**given):
    defaults = dict.fromkeys(("alias", "allow", "public"), ()) | dict.fromkeys(("cert", "key"))
    defaults |= {"host": "127.0.0.1", "port": 0, "peers": "", "limit_rate": None}
    return ServerOptions.read(**defaults | given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"host": "0.0.0.0"}, "PREHEAT_TOKEN"),
        ({"host": ""}, "PREHEAT_TOKEN"),
        ({"alias": ["s3://models"]}, "NAME=PREFIX"),
        ({"alias": ["a=s3://x/", "a=s3://y/"]}, "same name"),
        ({"alias": ["a=s3://x/", "A=s3://y/"]}, "same name"),
        ({"alias": ["a=/srv/models"]}, "local paths never"),
        ({"allow": ["https://user:secret@host/"]}, "password"),
        ({"peers": "ftp://a"}, "--peers"),
        ({"limit_rate": "50Mbit"}, "bits"),
        ({"limit_rate": "0"}, "no limit"),
        ({"key": "key.pem"}, "--cert"),
    ],
)
def test_options_that_are_refused(given, message):
    with pytest.raises(preheat.UsageError, match=message):
        options(**given)


def test_another_address_is_allowed_with_a_token_or_a_pattern(monkeypatch):
    assert options(host="0.0.0.0", public=["org/*"]).public == ("hf://org/*",)
    monkeypatch.setenv("PREHEAT_TOKEN", "t")
    assert options(host="0.0.0.0", limit_rate="5 MB/s").rate == 5_000_000


def test_a_bare_host_gets_the_usual_port():
    assert options(peers="a, b:1/x, c/x/, [::1], https://d").peers == (
        *("http://a:7070", "http://b:1/x", "http://c:7070/x"),
        *("http://[::1]:7070", "https://d"),
    )


def test_an_alias_in_another_letter_case_does_not_go_to_the_hub():
    aliases = options(alias=["Acme=s3://models/"]).aliases
    for name in ("Acme", "acme", "ACME"):
        assert aliased(aliases, parse_source(f"hf://{name}/Tiny")).base == "s3://models/Tiny"
    assert aliased(aliases, parse_source("hf://acme2/Tiny")) is None


def test_on_another_address_a_local_program_is_anyone(tmp_path):
    done = namespace.run(
        [sys.executable, "-c", ELSEWHERE, tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.split() == ["200", "403", "403"] * 2, done.stderr
