"""Real llama.cpp programs: workers, and a run that prints tokens."""

import contextlib
import re
import shlex
import socket
import struct
import subprocess
import threading

from tests.support.servers import Daemon, require

# Greedy, on one thread, so that equal weights give equal tokens.
SAMPLING = shlex.split("-p a -n 12 --temp 0 -no-cnv --no-warmup -c 256 -t 1 --ignore-eos")
# llama-completion can exit before its printing thread has finished. It does wait for that thread
# before it changes colour to ask for input, of which there is none. So the tokens end there.
SAMPLING += ["--interactive", "--simple-io", "--color", "on"]
END = b"\x1b[1m\x1b[32m"


def tokens_in(output):
    return re.sub(rb"\x1b\[[0-9]+m", b"", output.partition(END)[0])


class Worker(Daemon):
    """`ggml-rpc-server`, with its cache in `self.cache`. `prefix` runs it in a namespace."""

    def __init__(self, folder, *, cache=True, devices=1, host="127.0.0.1", prefix=()):
        super().__init__(folder)
        self.address, self.cache = f"{host}:{self.port}", self.folder / "rpc"
        self.env = {"LLAMA_CACHE": str(self.folder)}
        self._is_near = not prefix
        command = [require("ggml-rpc-server"), "-H", host, "-p", self.port, "-t", 1]
        command += ["-d", ",".join(["CPU"] * devices), *["-c"] * cache]
        self.launch([*prefix, *command], **self.env)

    def is_ready(self):
        if self._is_near:
            return super().is_ready()
        with open(f"/proc/{self.process.pid}/net/tcp") as table:
            return f":{self.port:04X} 00000000:0000 0A" in table.read()  # listening

    def entries(self):
        return {path.name: path.read_bytes() for path in self.cache.glob("[0-9a-f]*")}


def completion(*arguments):
    return [require("llama-completion"), *SAMPLING, *map(str, arguments)]


def words(source, workers, *command):
    rpc = ",".join(worker.address for worker in workers)
    return ["run", source, "--rpc", rpc, "--tensor-split", "1,1", "--", *command]


def hidden(*arguments):
    """llama-completion, with arguments that Preheat cannot see."""
    return ["sh", "-c", f'exec "$@" {" ".join(arguments)}', "sh", *completion()]


def stock_tokens(model, *arguments):
    """What llama.cpp alone prints for the whole file."""
    command = completion("-m", model, "-fit", "off", *arguments)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    assert END in done.stdout
    return tokens_in(done.stdout)


class Listener:
    """A loopback port that hands each connection to `serve`, on a thread."""

    def __init__(self, serve):
        self._sock, self._serve = socket.create_server(("127.0.0.1", 0)), serve
        self.address = f"127.0.0.1:{self._sock.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._sock.accept()[0]
                threading.Thread(target=self._handle, args=[client], daemon=True).start()

    def _handle(self, client):
        with client, contextlib.suppress(OSError):
            self._serve(client)


class Tap(Listener):
    """Stands for a worker or a server, and counts the bytes. `version` replaces a worker's own.

    After `limit` bytes it hangs up, as a worker that died would.
    """

    def __init__(self, worker, *, version=None, limit=None):
        self._port, self._version, self._limit = worker.port, version, limit
        self.sent = self.got = 0
        super().__init__(self._pass)

    def _pass(self, client):
        with socket.create_connection(("127.0.0.1", self._port)) as worker:
            # A reset, as the relay ends with: the real worker is to outlive the tap.
            worker.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for sock in (client, worker):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._answer, args=[worker, client], daemon=True).start()
            try:
                while data := client.recv(1 << 20):
                    self.sent += len(data)
                    if self._limit is not None and self.sent > self._limit:
                        break
                    worker.sendall(data)
            finally:
                worker.shutdown(socket.SHUT_RD)

    def _answer(self, worker, client):
        with contextlib.suppress(OSError):
            hello = bytearray(worker.recv(36, socket.MSG_WAITALL))
            hello[8:11] = self._version or hello[8:11]
            client.sendall(hello)
            while data := worker.recv(1 << 20):
                self.got += len(data)
                self._send(client, data)
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def _send(self, client, data):
        client.sendall(data)
