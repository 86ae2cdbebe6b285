"""What the sweeps have a `Worker` do. A `cache` is the arguments of a `preheat.Cache`."""

import contextlib
import os
import sys
import time
from pathlib import Path
from unittest import mock

import preheat
from preheat._cache import core_of, follower_marks, inventory
from preheat._cache.files import pushing
from preheat._transfer import CallContext
from tests.support import models
from tests.support.models import assert_same
from tests.support.scene import MB
from tests.support.slow_disk import SlowDisk

# How long it is before a retry, or before giving up. What is then done stays as it is.
HURRIED = {
    "_transfer.retry.FIRST_DELAY": 0.001,
    "_transfer.retry.OUTAGE": 0.05,
    "_cache.files.pushing.sending.OUTAGE": 0.1,
    "_server.sender.OUTAGE": 0.6,
    "_cache.following.follower._FIRST_RETRY": 0.01,
    "_origins.bucket_upload._DELAYS": (0.001,) * 5,
    "_origins.server._SHORT_REST": 0.1,
}
# A server that has failed must answer within this to be used again, however busy the machine is.
PATIENT = {"_cache.servers.fleet._RECHECK": 3.0}
kept = {}
"""What a worker holds from one call to the next."""


def patch(values):
    for name, value in values.items():
        mock.patch(f"preheat.{name}", value).start()


def setenv(name, value):
    os.environ[name] = value


def allow_pushes():
    setenv("PREHEAT_WRITE_TOKEN", "write-secret")


def skip_syncs():
    """They would only take time: what a power cut loses is for `cut_power` to say."""
    os.fsync = lambda fd: None


def reboot():
    patch({"_system.machine.boot_id": lambda: b"next one"})


def command(*arguments):
    from preheat._cli import main

    sys.argv = ["preheat", *map(str, arguments)]
    main()


def load(cache, source, **options):
    return preheat.Cache(**cache).load(source, framework="numpy", **options)


def pull(cache, source):
    return models.read(preheat.Cache(**cache).pull(source))


def push(cache, model, dest, **options):
    return preheat.Cache(**cache).push(model, dest, **options)


def revisions(cache, dest):
    core, place = core_of(preheat.Cache(**cache)), pushing.parse_target(dest)
    return [f"{dest}@{it.revision}" for it in pushing.list_revisions(core, place, CallContext())]


def cached(cache):
    """How many revisions it has."""
    return len(preheat.Cache(**cache).list())


def followed(cache):
    """How many of them a follower may remove."""
    core = core_of(preheat.Cache(**cache))
    return sum(follower_marks.is_marked(core, it.record) for it in inventory.held_models(core))


def verify(cache, source=None):
    results = preheat.Cache(**cache).verify(source)
    assert all(result.ok for result in results), results


def check_offline(cache, source, *versions):
    """Each layer that is there is one of these versions'. Any other is refused."""
    for layer in range(len(versions[0])):
        with contextlib.suppress(preheat.Error):
            got = load(cache | {"offline": True}, source, layers=layer)
            which(got, [models.layers_of(version, [layer]) for version in versions])


def which(got, versions):
    """The index of the one that all these tensors are of."""
    for index, version in enumerate(versions):
        with contextlib.suppress(AssertionError):
            assert_same(got, version)
            return index
    raise AssertionError(f"WRONG BYTES: {sorted(got)} are not those of any one version")


def load_with_nothing_written(cache, source):
    kept["disk"] = disk = SlowDisk().install()
    kept["model"] = model = preheat.Cache(**cache).open(source, "numpy")
    kept["tensors"] = tensors = model.load()
    assert disk.direct + disk.behind < MB
    tensors.pop(next(iter(tensors)))[:] = 7


def catch_up():
    """Returns the tensors that were loaded, but for the first."""
    kept["disk"].catch_up()
    return kept["tensors"]


def load_again():
    return kept["model"].load()


def next_version(cache, source):
    """Its pinned source and its tensors."""
    if "follower" not in kept:
        kept["follower"] = preheat.Cache(**cache).follow(source, framework="numpy", check_every=0.1)
    version = next(kept["follower"])
    return version.source, version.load()


def hold_next_version(cache, source):
    """The tensors of each version that the follower has given, as they are now."""
    kept.setdefault("versions", []).append(next_version(cache, source)[1])
    return kept["versions"]


def download(repo, endpoint, cache_dir):
    """As a stock client. Returns the files, or None if it gave up."""
    from huggingface_hub import close_session, snapshot_download

    close_session()  # which trusts the last run's certificate
    sleep = time.sleep
    with mock.patch("time.sleep", lambda seconds: sleep(min(seconds, 0.01))):
        try:
            folder = snapshot_download(repo, endpoint=endpoint, cache_dir=cache_dir, token=False)
        except Exception as error:
            return print(f"huggingface_hub gave up: {error!r}", flush=True)
    return models.read(Path(folder))
