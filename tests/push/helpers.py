"""What the tests of `push` share."""

import itertools
import json
import os
import tempfile

import pytest

import preheat
from preheat._cache import core_of
from preheat._cache.files import pushing
from preheat._transfer import CallContext
from tests.server.proxy import Proxy
from tests.support import models

WRITE_TOKEN = "write-secret"
_seeds = itertools.count(1)


def to(*kinds):
    kinds = kinds or ("server", "folder", "minio")
    return pytest.mark.parametrize("dest", kinds, indirect=True)


def version(folder=None, **options):
    """A checkpoint in two shards that no other test has: its files, or its folder."""
    seed = next(_seeds)
    files = models.llama(layers=2, shards=2, seed=seed, **options)
    files["generation_config.json"] = json.dumps({"seed": seed}).encode()
    return files if folder is None else models.write(files, folder / f"checkpoint-{seed}")


def new_node(**options):
    """A cache that has nothing."""
    return preheat.Cache(tempfile.mkdtemp(dir=os.environ["HOME"]), **options)


def pulled(source, **options):
    """The source's files as a new node gets them, less manifests."""
    files = models.read(new_node().pull(source, **options))
    return {path: data for path, data in files.items() if not path.endswith(".preheat.json")}


def listed(dest):
    """Pinned sources, the newest first."""
    found = pushing.list_revisions(core_of(), pushing.parse_target(dest), CallContext())
    return [f"{dest}@{it.revision}" for it in found]


class CountingProxy(Proxy):
    """Counts every byte, both ways."""

    def __init__(self, server):
        self._counts = []
        super().__init__(server)

    def _relay(self, source, target, is_reply):
        super()._relay(_Counted(source, self._counts), target, is_reply)

    def count(self):
        """Since the last call."""
        total, self._counts[:] = sum(self._counts), []
        return total


class _Counted:
    def __init__(self, sock, counts):
        self._sock, self._counts, self.shutdown = sock, counts, sock.shutdown

    def recv(self, size):
        self._counts.append(len(data := self._sock.recv(size)))
        return data
