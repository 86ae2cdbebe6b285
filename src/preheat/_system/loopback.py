"""Who is at the other end of an accepted TCP connection, if that end is on this machine.

Where the system will not tell, or the other end has been closed, the answer is no. Both calls
block, on macOS for as long as `lsof` takes, so ask once for each connection.
"""

import contextlib
import ipaddress
import os
import socket
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc")
_READS = 3  # Linux's table is read a page at a time, and can skip a row while it changes

Ends = tuple[tuple[str, int], tuple[str, int]]
"""The other end's own address, and then ours."""


def is_own_account(connection: socket.socket) -> bool:
    """Whether the account that runs this process made the connection."""
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        ends = connection.getpeername()[:2], connection.getsockname()[:2]
        owners = _table_rows(ends) if _PROC.exists() else _lsof_rows(ends)
        return any(uid == os.geteuid() for uid, _ in owners)
    return False


def is_from_program(connection: socket.socket, pid: int) -> bool:
    """Whether the process `pid` holds the other end, or one that it started does."""
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        ends = connection.getpeername()[:2], connection.getsockname()[:2]
        if not _PROC.exists():
            return not {holder for _, holder in _lsof_rows(ends)}.isdisjoint(_family(pid))
        names = {f"socket:[{inode}]" for _, inode in _table_rows(ends)}
        return any(not names.isdisjoint(_open_files(member)) for member in _family(pid))
    return False


def _table_rows(ends: Ends) -> Iterator[tuple[int, int]]:
    """The other end's uid and inode. A socket that its program has closed has no inode."""
    for table in ("tcp", "tcp6") * _READS:
        wanted = [_as_in_table(host, port, table) for host, port in ends]
        with contextlib.suppress(FileNotFoundError), (_PROC / "net" / table).open() as lines:
            for row in (line.split() for line in lines if wanted[0] in line):
                if row[1:3] == wanted and row[9] != "0":
                    yield int(row[7]), int(row[9])
                    return


def _as_in_table(host: str, port: int, table: str) -> str:
    packed = ipaddress.ip_address(host).packed
    if table == "tcp6" and len(packed) == 4:  # Java reaches IPv4 addresses by IPv6 sockets
        packed = bytes(10) + b"\xff\xff" + packed
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{port:04X}"


def _lsof_rows(ends: Ends) -> Iterator[tuple[int, int]]:
    """The uid and pid of each holder of the other end. macOS may hide its own table of sockets."""
    name = "->".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in ends)
    fields = {}
    for line in _output("lsof", "-nPw", "-Fpun", f"-iTCP:{ends[0][1]}").splitlines():
        fields[line[:1]] = line[1:]
        if line == f"n{name}":
            yield int(fields["u"]), int(fields["p"])


def _family(pid: int) -> Iterator[int]:
    """`pid` and then its descendants, which are looked for only if the caller goes on to them."""
    yield pid
    rows = []
    if not _PROC.exists():
        rows = [line.split() for line in _output("ps", "-A", "-opid=", "-oppid=").splitlines()]
    for path in _PROC.glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            rows.append([path.parent.name, path.read_text("latin-1").rpartition(")")[2].split()[1]])
    family = [pid]
    for member in family:
        family += [int(it) for it, parent in rows if int(parent) == member and int(it) != pid]
    yield from family[1:]


def _open_files(pid: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for link in (_PROC / str(pid) / "fd").iterdir():
            with contextlib.suppress(OSError):
                yield os.readlink(link)


def _output(*command: str) -> str:
    system = {"PATH": "/usr/sbin:/usr/bin:/bin"}
    return subprocess.run(command, env=system, capture_output=True, text=True, timeout=30).stdout
