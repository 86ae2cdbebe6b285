"""macOS's rules, enforced by stand-ins."""

import errno
import fcntl
import mmap
import os
import platform
import shutil
import ssl
import sys
import tempfile
import warnings

import pytest

import preheat
from preheat._origins import parse_destination, upload
from preheat._system import disk
from tests.origins.helpers import NAME
from tests.support import models
from tests.support.servers import Nginx

INT_MAX = 2**31 - 1


def test_no_call_on_a_file_asks_for_over_2_gib(monkeypatch):
    def call(size, offset):
        if size > INT_MAX:
            raise OSError(errno.EINVAL, "Invalid argument")
        assert offset == sum(moved)
        moved.append(size)
        return size

    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: call(len(data), at))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: call(len(buffers[0]), at))
    monkeypatch.setattr(os, "pread", lambda fd, size, at: call(size, at) and b"")
    huge = memoryview(mmap.mmap(-1, INT_MAX + 2, prot=mmap.PROT_READ))
    for move in (disk.write_at, disk.read_into):
        moved = []
        move(0, huge, 0)
        assert sum(moved) == len(huge)
    moved = []
    assert disk.read_at(0, len(huge), 0) == b""


@pytest.mark.parametrize("number", [errno.ENOTSUP, errno.EINVAL, errno.ENOTTY, errno.EIO])
def test_a_full_sync_falls_back_only_where_the_mount_lacks_it(monkeypatch, tmp_path, number):
    def full_sync(fd, command):
        calls.append(command)
        raise OSError(number, os.strerror(number))

    calls, folder = [], parse_destination(tmp_path / "out")
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mac.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
        mac.setattr(fcntl, "fcntl", full_sync)
        mac.setattr(os, "fsync", lambda fd: calls.append("plain"))
        if number == errno.EIO:
            with pytest.raises(preheat.Error, match="Input/output"):
                upload(folder, NAME, [b"1"])
        else:
            upload(folder, NAME, [b"1"])
            assert calls == ["full", "plain"] * 2  # the file, then its folder


@pytest.mark.parametrize("free", [0, 1 << 40])
def test_what_the_cache_cannot_keep_needs_no_room_in_tmpdir(hub, monkeypatch, tmp_path, free):
    def usage(path):
        return real_usage(path)._replace(free=free) if path == folder else real_usage(path)

    def pwrite(fd, data, at):
        if not free and not os.fstat(fd).st_nlink:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_pwrite(fd, data, at)

    real_usage, real_pwrite = shutil.disk_usage, os.pwrite
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(os, "pwrite", pwrite)
    hub.add("org/name", models.llama(width=256))
    cache, right = preheat.Cache(max_size="1MB"), models.llama_tensors(width=256)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", preheat.PreheatWarning)
        for selection in ({}, {"layers": [0, 2]}):
            tensors = cache.load("org/name", framework="numpy", **selection)
            assert len(tensors) == (18 if selection else len(right))
            for name, tensor in tensors.items():
                assert (tensor == right[name]).all()
                tensor += 1


def test_an_authority_in_the_keychain_is_trusted(monkeypatch, tmp_path):
    import truststore

    def keychain(protocol):
        context = ssl.SSLContext(protocol)
        if is_in_keychain:
            context.load_verify_locations(server.ca)
        return context

    monkeypatch.setattr(truststore, "SSLContext", keychain)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, False)
    with Nginx(tmp_path / "nginx", tls=True) as server:
        source = server.put(models.llama(), "m") + f"/{NAME}"
        is_in_keychain = False
        with pytest.raises(preheat.OriginError, match="not trusted"):
            preheat.load(source, framework="numpy")
        is_in_keychain = True
        assert preheat.load(source, framework="numpy")
