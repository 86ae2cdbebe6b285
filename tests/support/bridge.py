"""Hosts as network namespaces on one bridge, in a namespace of its own with no route out.

with Bridge(rate="200mbit") as lan:
    origin, node = lan.host(), lan.host()
    url = origin.serve(hub.url)
    node.run(["curl", url], check=True)
    assert origin.sent > size

The caller stays outside. `Nginx` and `PreheatServer` take `host=` to run on one.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import tools

# Keeps a namespace alive and makes sockets in it. When its owner ends, however that happens, it
# ends all that was started there.
HOLDER = """
import contextlib, os, signal, socket, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
owner, own = socket.socket(fileno=0), os.readlink("/proc/self/ns/net")
assert own != sys.argv[1], "this is the owner's namespace"
with contextlib.suppress(OSError):
    owner.send(b"!")
    while kind := owner.recv(1):
        with socket.socket(type=kind[0]) as made:
            socket.send_fds(owner, [b"!"], [made.fileno()])
for pid in filter(str.isdigit, os.listdir("/proc")):
    with contextlib.suppress(OSError):
        if int(pid) != os.getpid() and os.readlink(f"/proc/{pid}/ns/net") == own:
            os.kill(int(pid), signal.SIGKILL)
"""
# Entering other mounts would otherwise leave the working directory.
ENTER = 'exec nsenter {flags} env -C "$PWD" "$@"'
SHAPE = "tbf rate {rate} burst 256kb latency 20ms"
# Names come from the bridge's own list, never through a daemon outside.
FILES = {"nsswitch.conf": "hosts: files\n", "resolv.conf": "", "host.conf": "multi on\n"}


class Namespace:
    """A network namespace, and all that runs in it."""

    def __init__(self, enter, *flags):
        self._stack, self._lock = ExitStack(), threading.Lock()
        self._holder_end, theirs = socket.socketpair()
        holder = [sys.executable, "-ISc", HOLDER, os.readlink("/proc/self/ns/net")]
        with theirs:
            command = [*enter, "unshare", "--net", *flags, *holder]
            self._holder = subprocess.Popen(command, stdin=theirs)
        if not self._holder_end.recv(1):
            self.close()
            tools.missing("a network namespace cannot be made here")
        self.pid = self._holder.pid
        user = "--user --preserve-credentials" if os.geteuid() else ""
        script = ENTER.format(flags=f"--target {self.pid} {user} --net --mount --uts")
        self.prefix = ["sh", "-c", script, "sh"]
        """Put before a command to run it here. The process keeps its id, so signals reach it."""

    def run(self, command, **options):
        return subprocess.run([*self.prefix, *map(str, command)], **options)

    def start(self, command, **options):
        """`subprocess.Popen`. It is killed when the bridge closes."""
        process = subprocess.Popen([*self.prefix, *map(str, command)], **options)
        return self._stack.enter_context(process)

    def socket(self, kind=socket.SOCK_STREAM):
        """An IPv4 socket that belongs here, for the caller's own use."""
        with self._lock:
            self._holder_end.send(bytes([kind]))
            (descriptor,) = socket.recv_fds(self._holder_end, 1, 1)[1]
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)

    def configure(self, *commands):
        """Run lines of shell, which may use `ip` and `tc`."""
        path = f"{Path(tools.find('ip')).parent}:{os.environ['PATH']}"
        self.run(["sh", "-ec", "\n".join(commands)], env={"PATH": path}, check=True)

    def close(self):
        with suppress(OSError):
            self._holder_end.shutdown(socket.SHUT_RDWR)
        self._holder.wait()
        self._stack.close()
        self._holder_end.close()


class Host(Namespace):
    """A machine called `name`, with one link to the bridge and `address` on it."""

    def __init__(self, switch, number):
        super().__init__(switch.prefix, "--uts")
        self.name, self.address = f"host{number}", f"10.77.{number // 250}.{number % 250 + 1}"
        self._switch = switch
        switch.configure(
            f"ip link add {self.name} type veth peer name eth0 netns {self.pid}",
            f"ip link set {self.name} addrgenmode none master bridge0 up",
        )
        self.configure(
            f"echo {self.name} > /proc/sys/kernel/hostname",
            f"ip address add {self.address}/16 dev eth0",
            "ip link set lo up",
            "ip link set eth0 addrgenmode none up",
            "ip route add 224.0.0.0/4 dev eth0",
        )

    def shape(self, rate):
        """Limit the link both ways, to a rate as tc spells it: `200mbit`."""
        for side, device in ((self, "eth0"), (self._switch, self.name)):
            side.configure(f"tc qdisc replace dev {device} root {SHAPE.format(rate=rate)}")

    def multicast(self, works):
        """Whether the bridge passes other hosts' multicast on to this one."""
        flood = "on" if works else "off"
        self._switch.configure(f"ip link set {self.name} type bridge_slave mcast_flood {flood}")

    def plug(self, is_in):
        """While it is out, all that it sends and is sent is lost, with no error."""
        self._switch.configure(
            f"ip link set {self.name} {'master bridge0' if is_in else 'nomaster'}"
        )

    @property
    def sent(self):
        """Bytes on its link so far, with the packets' headers."""
        return self._counters()[8]

    @property
    def received(self):
        return self._counters()[0]

    def _counters(self):
        row = Path(f"/proc/{self.pid}/net/dev").read_text().partition("eth0:")[2]
        return [int(count) for count in row.split()[:16]]

    def serve(self, url):
        """Make the caller's loopback server answer at this host's address. Returns that URL."""
        port = urlsplit(url).port
        self._relay(self.socket(), (self.address, port), socket.socket, ("127.0.0.1", port))
        return url.replace("127.0.0.1", self.address, 1)

    def reach(self, url):
        """A loopback URL by which the caller asks for `url` as a program on this host would."""
        parts = urlsplit(url)
        target = parts.hostname, parts.port
        port = self._relay(socket.socket(), ("127.0.0.1", 0), self.socket, target)
        return parts._replace(netloc=f"127.0.0.1:{port}").geturl()

    def _relay(self, listener, address, make_socket, target):
        def accept():
            with listener, suppress(OSError):
                while True:
                    near = listener.accept()[0]
                    _spawn(_join, near, make_socket(), target)

        listener.bind(address)
        listener.listen(1024)
        self._stack.callback(_spawn(accept).join)
        self._stack.callback(_shut, listener, socket.SHUT_RDWR)
        return listener.getsockname()[1]


class Bridge:
    """A LAN. Each link has `rate` both ways, and without `multicast` none passes between hosts."""

    def __init__(self, *, rate=None, multicast=True):
        for program in ("unshare", "nsenter", "ip", "tc"):
            tools.require(program, f"network namespaces need Linux's {program}")
        self.hosts = []
        self._rate, self._multicast = rate, multicast
        self._names = "127.0.0.1 localhost\n"
        self._folder = tempfile.TemporaryDirectory()
        user = ["--map-root-user"] if os.geteuid() else []
        self._switch = Namespace([], "--mount", "--uts", *user)
        for name, text in (FILES | {"hosts": self._names}).items():
            (path := Path(self._folder.name, name)).write_text(text)
            self._switch.configure(f"[ ! -e /etc/{name} ] || mount --bind '{path}' /etc/{name}")
        self._switch.configure(
            "ip link add bridge0 type bridge mcast_snooping 0",
            "ip link set bridge0 addrgenmode none up",
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def host(self, *, rate=None):
        host = Host(self._switch, len(self.hosts))
        self.hosts.append(host)
        if rate := rate or self._rate:
            host.shape(rate)
        if not self._multicast:
            host.multicast(False)
        self.name(host.name, host)
        return host

    def name(self, name, *hosts):
        """On every host, `name` now stands for these hosts' addresses too."""
        self._names += "".join(f"{host.address} {name}\n" for host in hosts)
        with Path(self._folder.name, "hosts").open("r+") as file:
            file.write(self._names)

    def close(self):
        for namespace in (*self.hosts, self._switch):
            namespace.close()
        self._folder.cleanup()


def _spawn(function, *args):
    (thread := threading.Thread(target=function, args=args, daemon=True)).start()
    return thread


def _shut(sock, how):
    with suppress(OSError):
        sock.shutdown(how)


def _join(near, far, target):
    with near, far, suppress(OSError):
        far.connect(target)
        back = _spawn(_copy, far, near)
        _copy(near, far)
        back.join()


def _copy(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            sink.sendall(data)
        return sink.shutdown(socket.SHUT_WR)
    for sock in (source, sink):
        _shut(sock, socket.SHUT_RDWR)
