"""Whom the relay serves, which versions it refuses, and what it leaves of its workers."""

import contextlib
import os
import socket
import sys
import threading
from pathlib import Path

import pytest

from tests.llama.cluster import Listener, Tap, completion, hidden, words
from tests.support.servers import require

HELLO = b"\x0e" + (24).to_bytes(8, "little") + bytes(24)
NEEDED = "commit f5e6915c2"


@pytest.fixture
def without_proc(monkeypatch):
    """As on macOS, Preheat's own code finds nothing under /proc."""
    require("lsof")

    def hide(method):
        real = getattr(Path, method)

        def call(path, *arguments, **options):
            hidden = Path("/nonexistent") if str(path).startswith("/proc") else path
            return real(hidden, *arguments, **options)

        monkeypatch.setattr(Path, method, call)

    for method in ("exists", "glob", "open", "iterdir"):
        hide(method)


@pytest.mark.usefixtures("without_proc")
def test_a_hidden_ngl_0_is_stopped_without_proc(llama, model, workers):
    done = llama(*words(model, workers, *hidden("-ngl", "0")), status=1)
    assert done.out == b""
    assert "before it loaded anything" in done.err
    assert llama(*words(model, workers, *hidden())).out == model.tokens


def test_a_script_that_drops_the_workers_gets_no_model(llama, model, workers):
    script = f'while [ "$1" != --model ]; do shift; done; exec {" ".join(completion())} -m "$2"'
    done = llama(*words(model, workers, "sh", "-c", script, "sh"), status=1)
    assert done.out == b""
    assert "was given no model" in done.err


def test_the_relay_serves_no_other_program(cli, model, workers):
    script = 'for word; do :; done; echo "$word"; read line; exec "$@"'
    command = words(model, workers, "sh", "-c", script, "sh", *completion())
    process = cli.start("llama", *command, stdin=-1, errors="replace")
    host, port = process.stdout.readline().split(",")[0].split(":")
    with socket.create_connection((host, int(port)), 60) as other:
        reply = b""
        with contextlib.suppress(ConnectionError):
            other.sendall(HELLO)
            reply = other.recv(100)
        assert reply == b""
        process.communicate("\n", 120)
    assert process.returncode == 0


@pytest.mark.parametrize("version", [b"\x04\0\0", b"\x07\0\0", b"\x0a\x01\0", b"\x0b\0\0"])
def test_a_worker_of_another_protocol_is_refused(llama, hub, model, start_worker, version):
    with Tap(start_worker(), version=version) as tap:
        done = llama.run(model.publish(hub), [tap], own=(), status=1)
    assert f"version {'.'.join(map(str, version))}" in done.err
    assert NEEDED in done.err
    assert hub.sent() == 0


def test_a_worker_that_hangs_up_on_a_greeting_with_a_body_is_refused(llama, model):
    with Listener(lambda client: client.recv(9, socket.MSG_WAITALL)) as old:
        assert NEEDED in llama.run(model, [old], status=1).err


OLD_PROGRAM = f"""
import socket, sys
host, port = sys.argv[sys.argv.index("--rpc") + 1].split(",")[0].split(":")
with socket.create_connection((host, int(port))) as relay:
    relay.sendall({HELLO})
    relay.recv(36, socket.MSG_WAITALL)
print(open(sys.argv[sys.argv.index("--model") + 1], "rb").read(4), flush=True)
__import__("time").sleep(5)
"""


def test_a_program_of_another_protocol_cannot_go_on_alone(llama, model, workers):
    """llama.cpp drops a worker whose version is not its own, and would run the stub by itself."""
    done = llama(*words(model, workers, sys.executable, "-c", OLD_PROGRAM), status=1)
    assert b"GGUF" not in done.out
    assert NEEDED in done.err


class MacWorker(Tap):
    """On macOS, a worker dies if it answers a client that has gone, by a reset or not.

    While it owes its first reply to a SET_TENSOR_HASH, `interrupt` is called.
    """

    def __init__(self, worker, interrupt):
        self._interrupt, self._gone = interrupt, threading.Event()
        self.died, self.answered, self._tail = False, threading.Event(), b""
        super().__init__(worker)

    def _pass(self, client):
        self._gone = gone = threading.Event()
        try:
            super()._pass(client)
        finally:
            gone.set()

    def _send(self, client, data):
        seen = self._tail + data  # a reply's size and its body may arrive apart
        self._tail = seen[-8:]
        if self._interrupt and b"\x01" + bytes(7) + b"\x01" in seen:
            interrupt, self._interrupt = self._interrupt, None
            interrupt()
            self.died = self._gone.wait(2)
            self.answered.set()
        client.sendall(data)


def test_a_worker_on_macos_outlives_a_program_that_is_killed(llama, model, workers, tmp_path):
    llama.run(model, workers)
    pid = tmp_path / "pid"
    command = ["sh", "-c", f'echo $$ >{pid}; exec "$@"', "sh", *completion()]
    with MacWorker(workers[0], lambda: os.kill(int(pid.read_text()), 9)) as mac:
        llama(*words(model, [mac, workers[1]], *command), status=137)
        assert mac.answered.wait(60)
    assert not mac.died
