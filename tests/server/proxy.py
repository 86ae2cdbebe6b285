"""A TCP relay in front of a server, to make that server look damaged, slow or dead."""

import socket
import threading
import time
from contextlib import suppress

import pytest

_BODY = 20_000  # a longer piece is a file's bytes, not JSON or headers


class Proxy:
    mode = "clean"
    """`flip`, `crawl`, `stall` and `drop` strike files' bytes; `silent` answers nothing at all."""

    def __init__(self, server, host="127.0.0.1", port=0):
        self._target = ("127.0.0.1", server.port)
        self._listener = socket.create_server((host, port))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        self.connections = self.passed = 0
        self.asked = 0
        """Bytes towards the server. `passed` counts those from it."""
        self.after = 0
        """Bytes that pass untouched first."""
        self._sockets = [self._listener]
        self._closed = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closed.set()
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(client := self._listener.accept()[0])
                self.connections += 1
                self._sockets.append(server := socket.create_connection(self._target))
                for pair in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, target, is_reply):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self.mode == "silent":
                    continue
                if is_reply and len(data) > _BODY and self.passed >= self.after:
                    data = self._spoil(bytearray(data), target)
                self.passed += len(data) * is_reply
                self.asked += len(data) * (not is_reply)
                target.sendall(data)
        for sock in (source, target):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _spoil(self, data, target):
        if self.mode == "flip":
            data[-1] ^= 0xFF
        elif self.mode == "stall":
            self._closed.wait()
        elif self.mode == "drop":
            self.mode = "clean"
            raise ConnectionAbortedError
        while self.mode == "crawl" and data:
            target.sendall(data[:100])
            del data[:100]
            time.sleep(0.05)
        return data


def give_addresses(monkeypatch, name, addresses):
    """Have this process find the host `name` at these addresses of loopback."""
    look_up = socket.getaddrinfo

    def look_up_each(host, *arguments, **options):
        hosts = addresses if host == name else [host]
        return [found for it in hosts for found in look_up(it, *arguments, **options)]

    with socket.socket() as probe:
        try:
            probe.bind((addresses[-1], 0))
        except OSError:
            pytest.skip("this system has one loopback address")
    monkeypatch.setattr(socket, "getaddrinfo", look_up_each)
