import functools
import gc
import itertools
import os
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

from preheat._http import connections
from preheat._origins import aws, clouds, hub_client
from preheat._store import buffered_mirror, syncer
from preheat._transfer import host_queue
from tests.support import environment, servers, tools, wire
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer
from tests.support.slow_disk import QuickGauge

# The tests' function-scoped fixtures only set a scene, so examples may share them.
hypothesis.settings.register_profile(
    "preheat",
    deadline=None,
    derandomize=tools.CI,
    print_blob=True,
    suppress_health_check=["too_slow", "function_scoped_fixture"],
)
hypothesis.settings.load_profile("preheat")
if tools.CI:
    # It also draws the constants of whichever modules are imported, which earlier tests decide.
    providers._get_local_constants = lambda: providers._local_constants

# The idle threads of torch and numpy spin, on cores that other tests' processes need.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background job starts with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
USER_ENV = dict(os.environ)
# No hyphen: obstore escapes it in a GCS bucket's name, which the emulator then does not know.
NAMES = (f"test{number}" for number in itertools.count())

# Prints the folder of a model's safetensors weights and small files, fetching them only once.
DOWNLOAD = """
import sys, pathlib, huggingface_hub
repo, folder = sys.argv[1], pathlib.Path(sys.argv[2])
done = folder / (repo.replace("/", "--") + ".path")
if not (done.exists() and pathlib.Path(done.read_text()).is_dir()):
    wanted = dict(allow_patterns=["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"])
    done.write_text(huggingface_hub.snapshot_download(
        repo, cache_dir=folder, ignore_patterns=["*/*"], token=False, **wanted))
print(done.read_text())
"""


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all of torch and transformers


def set_env(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    # huggingface_hub reads these once, on import, which may have been in another test.
    if constants := sys.modules.get("huggingface_hub.constants"):
        endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        home = os.environ["HF_HOME"]
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": home,
            "HF_HUB_CACHE": f"{home}/hub",
            "HF_TOKEN_PATH": f"{home}/token",
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        if hf_api := sys.modules.get("huggingface_hub.hf_api"):
            monkeypatch.setattr(hf_api.api, "endpoint", endpoint)


@pytest.fixture(scope="session")
def nowhere():
    """The URL of a loopback port that refuses every connection."""
    sock, port = wire.reserve()
    with sock:
        yield f"http://127.0.0.1:{port}"


def isolate(monkeypatch, folder, nowhere, *, real_hub=False):
    env = environment.isolated(USER_ENV, folder, nowhere, real_hub=real_hub)
    for name in os.environ.keys() - env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    set_env(monkeypatch, env)
    Path(env["HOME"]).mkdir()
    steady_disk(monkeypatch)


def steady_disk(monkeypatch):
    """What a call leaves on the disk depends on neither the machine's load nor earlier tests."""
    # A busy machine passes for a slow disk, whose writes outlast a load. `SlowDisk` tests that.
    monkeypatch.setattr(buffered_mirror, "_gauges", defaultdict(QuickGauge))
    monkeypatch.setattr(PreheatServer, "constants", [("_store.backlog._BEHIND", 1e9)])
    # One test's timer would sync, and so write to, a later one's files. While something is due,
    # none is started. Other processes still sync, forked ones too.
    monkeypatch.setattr(syncer, "_due", {"nothing": lambda: None})


def forget_hosts():
    """A later server may get the same port, and must not inherit a wait, a region or a verdict."""
    for known in (hub_client._waits, host_queue._queues, aws._regions, connections._by_keychain):
        known.clear()
    clouds._answers.cache_clear()
    # Those to servers that have gone would add up to thousands of descriptors.
    with connections._lock:
        idle = [connection for route in connections._idle.values() for connection in route]
        connections._idle.clear()
    for connection in idle:
        connection.close()


@pytest.fixture(scope="session", autouse=True)
def _isolated_session(tmp_path_factory, nowhere):
    """Fixtures of a wider scope than a test are isolated too."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        isolate(monkeypatch, tmp_path_factory.mktemp("session"), nowhere)
        yield


@pytest.fixture(autouse=True)
def _isolated(request, monkeypatch, tmp_path, nowhere):
    """No test sees the user's settings, or reaches past loopback unless it is marked `real_hub`."""
    real_hub = request.node.get_closest_marker("real_hub") is not None
    if real_hub:
        request.getfixturevalue("_hub_in_reach")
    isolate(monkeypatch, tmp_path, nowhere, real_hub=real_hub)
    forget_hosts()


def run_with_hub(folder, nowhere, *arguments):
    env = environment.isolated(USER_ENV, folder, nowhere, real_hub=True)
    command = [sys.executable, "-c", *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        tools.missing(f"the hub cannot be reached: {done.stderr.strip()[-300:]}")
    return done.stdout.strip()


@pytest.fixture(scope="session")
def _hub_in_reach(tmp_path_factory, nowhere):
    probe = "import huggingface_hub as hub; hub.model_info('google-t5/t5-small', timeout=30)"
    run_with_hub(tmp_path_factory.mktemp("probe"), nowhere, probe)


@pytest.fixture(scope="session")
def real_model(tmp_path_factory, nowhere):
    """`real_model(repo)` is the folder of a model from the hub, kept between runs. Only read it."""
    folder = tmp_path_factory.mktemp("download")

    @functools.cache
    def download(repo):
        return Path(run_with_hub(folder, nowhere, DOWNLOAD, repo, tools.TOOLS / "models"))

    return download


@pytest.fixture
def hub(_isolated, monkeypatch):
    """A stand-in hub, at `HF_ENDPOINT`."""
    with Hub() as hub:
        set_env(monkeypatch, {"HF_ENDPOINT": hub.url})
        yield hub


def session_server(kind):
    @pytest.fixture(scope="session")
    def server(tmp_path_factory):
        with kind(tmp_path_factory.mktemp(kind.__name__.lower())) as running:
            yield running

    return server


nginx_server = session_server(servers.Nginx)
minio_server = session_server(servers.Minio)
gcs_server = session_server(servers.Gcs)
azure_server = session_server(servers.Azurite)


def new_bucket(server, monkeypatch):
    set_env(monkeypatch, server.env)
    return servers.Bucket(server, next(NAMES))


@pytest.fixture
def nginx(nginx_server):
    """An empty folder on nginx: `url`, `root`, `put(files, prefix)`, `requests`, `sent()`."""
    nginx_server.reset()
    return servers.Site(nginx_server, next(NAMES))


@pytest.fixture
def minio(_isolated, minio_server, monkeypatch):
    """An empty S3 bucket, with the environment set: `url`, `put(files, prefix)`, `get(key)`."""
    return new_bucket(minio_server, monkeypatch)


@pytest.fixture
def gcs(_isolated, gcs_server, monkeypatch):
    """Like `minio`, on the GCS emulator."""
    return new_bucket(gcs_server, monkeypatch)


@pytest.fixture
def azure(_isolated, azure_server, monkeypatch):
    """Like `minio`, on Azurite."""
    return new_bucket(azure_server, monkeypatch)


@pytest.fixture
def cache(request, _isolated):
    """A `Cache` on this test's `PREHEAT_CACHE`, made after the test's origins have set theirs."""
    import preheat

    for origin in {"hub", "minio", "gcs", "azure"}.intersection(request.fixturenames):
        request.getfixturevalue(origin)
    return preheat.Cache()


class Cli:
    """Runs `python -m preheat ARGS`. `env` adds to the test's environment."""

    def __init__(self):
        self.started = []

    def __call__(self, *args, env=None, input=None, check=False, timeout=120, **options):
        """Run to the end. Returns a `CompletedProcess` with text; with `check`, it must exit 0."""
        process = self.start(*args, env=env, stdin=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(input, timeout)
        assert not (check and process.returncode), f"exit {process.returncode}: {stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def start(self, *args, env=None, **options):
        """Returns a `Popen`, which is killed when the test ends."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-m", "preheat", *map(str, args)]
        env = os.environ | {name: str(value) for name, value in (env or {}).items()}
        self.started.append(subprocess.Popen(command, env=env, **{"text": True} | pipes | options))
        return self.started[-1]


@pytest.fixture
def cli(_isolated):
    cli = Cli()
    yield cli
    for process in cli.started:
        with process:
            process.kill()
