"""Who is at the other end of a connection: by Linux's table, and by `lsof`, as on macOS."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from preheat._system import loopback
from tests.support.tools import require

NOBODY = 65534
CLIENT = """
import os, socket, sys
host, port, uid = sys.argv[1:]
os.setuid(int(uid))
sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
sock.connect((host.encode(), int(port)))
sock.recv(1)
"""


@pytest.fixture(params=["table", "lsof"], autouse=True)
def system(request, monkeypatch):
    if request.param == "lsof":
        require("lsof")
        monkeypatch.setattr(loopback, "_PROC", Path("/no/such/folder"))


@pytest.fixture
def connect():
    started = []

    def connect(host="127.0.0.1", *, uid=None, script=False):
        family = socket.AF_INET6 if host == "::1" else socket.AF_INET
        try:
            listener = socket.create_server((host.removeprefix("::ffff:"), 0), family=family)
        except OSError:
            pytest.skip("There is no IPv6 here.")
        with listener:
            port, uid = listener.getsockname()[1], os.geteuid() if uid is None else uid
            command = [sys.executable, "-c", CLIENT, host, str(port), str(uid)]
            process = subprocess.Popen(["sh", "-c", '"$@"; true', "-"] * script + command)
            listener.settimeout(60)
            started.append((listener.accept()[0], process))
        return started[-1]

    yield connect
    for connection, process in started:
        connection.close()
        process.wait()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_own_program_is_known(connect, host):
    connection, process = connect(host)
    assert loopback.is_own_account(connection)
    assert loopback.is_from_program(connection, process.pid)


def test_a_program_is_known_behind_a_script_and_not_taken_for_another(connect):
    (first, script), (second, other) = connect(script=True), connect()
    assert loopback.is_from_program(first, script.pid)
    assert not loopback.is_from_program(second, script.pid)
    assert not loopback.is_from_program(first, other.pid)


def test_another_account_is_not_own(connect):
    require(os.geteuid() == 0, "Only root can act as another account.")
    assert not loopback.is_own_account(connect(uid=NOBODY)[0])


def test_an_end_that_was_closed_is_no_ones(connect):
    connection, process = connect()
    connection.send(b".")
    process.wait()
    assert not loopback.is_own_account(connection)
