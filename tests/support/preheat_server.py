"""A real `preheat serve` process, on a free loopback port with a cache of its own.

with PreheatServer(tmp_path / "server", "--public", "*", env={"PREHEAT_TOKEN": "t"}) as server:
    server.get("/org/name/resolve/main/config.json").data
    server.metric("preheat_requests_total", result="hit")

It inherits the test's environment, so start it after the `hub` or bucket fixture has set theirs.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import urllib3

from tests.support.tools import keep_port

PATCHED = """
import runpy, unittest.mock
for name, value in {limits!r}.items():
    unittest.mock.patch("preheat." + name, value).start()
runpy.run_module("preheat", run_name="__main__")
"""


class PreheatServer:
    constants = ()
    """Pairs of a name below `preheat` and the value that it has in every server."""

    def __init__(
        self, folder, *flags, env=None, port=0, wait=True, limits=None, prelude="", host=None
    ):
        """Without `wait`, call `ready` later: several can then start side by side.

        `limits` replaces constants of `preheat._server`, such as `{"sender._STALL": 1}`.
        `prelude` is code that runs in its process first.
        With `host`, it runs on that host of a `Bridge`, and `url` is for the other hosts.
        """
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.cache = self.folder / "cache"
        self.host, self._prefix = host, host.prefix if host else []
        flags = ("--host", "0.0.0.0", *flags) if host else flags
        self.flags, self.port, self.limits, self.prelude = flags, port, limits, prelude
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("PREHEAT_")}
        self.env |= {"PREHEAT_CACHE": self.cache, "HF_HOME": self.folder / "hf", **(env or {})}
        self._http = urllib3.PoolManager(retries=False, timeout=60, maxsize=16)
        self.start(wait=wait)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self, *, wait=True):
        """After `stop` or `kill`, it comes back on the same port with the same cache."""
        self._keep_port()
        limits = {f"_server.{name}": value for name, value in (self.limits or {}).items()}
        limits |= self.constants
        script = self.prelude + PATCHED.format(limits=limits)
        program = ["-c", script] if limits or self.prelude else ["-m", "preheat"]
        command = [*self._prefix, sys.executable, *program, "serve", "--port", self.port]
        with (self.folder / "output.log").open("wb") as output:
            self.process = subprocess.Popen(
                list(map(str, [*command, *self.flags])),
                env={name: str(value) for name, value in self.env.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        if wait:
            self.ready()

    def ready(self):
        deadline = time.monotonic() + 90
        while not (found := re.search(r'(?:HF_ENDPOINT=|"url": ")(\S+:(\d+))[\n"]', self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"preheat serve did not start:\n{self.log}")
            time.sleep(0.01)
        self.url, self.port = found[1], int(found[2])
        if self.host:
            self.url = f"http://{self.host.address}:{self.port}"
            self._reached = self.host.reach(self.url)
        return self

    @property
    def log(self):
        """All that it has printed."""
        return (self.folder / "output.log").read_text()

    def events(self, event):
        """The whole lines of that kind so far, from a server with `--log-format json`."""
        lines = map(json.loads, self.log.split("\n")[:-1])
        return [line for line in lines if line["event"] == event]

    def stop(self):
        """SIGTERM. Returns its exit status."""
        self._http.clear()
        self.process.terminate()
        status = self.process.wait(60)
        self._keep_port()
        return status

    def kill(self):
        self._http.clear()
        self.process.kill()
        self.process.wait()
        self._keep_port()

    def _keep_port(self):
        if self.port and not self.host:
            keep_port(self.port)

    def request(self, method, path, *, token=None, headers=(), **options):
        """A urllib3 response. `options` are urllib3's: `fields`, `json`, `body`..."""
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        url = self._reached if self.host else self.url
        return self._http.request(method, url + path, headers=headers, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.get("/metrics").data.decode())
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"there is no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())
