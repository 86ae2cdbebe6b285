import contextlib
import functools
import itertools
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from preheat import _cli
from tests.llama.cluster import Worker, completion, stock_tokens, tokens_in
from tests.llama.models import tensors_of, write_model


@dataclass
class Model:
    path: Path

    def __str__(self):
        return str(self.path)

    @functools.cached_property
    def tokens(self):
        """Of a local run, without Preheat or workers."""
        return stock_tokens(self.path)

    @functools.cached_property
    def tensors(self):
        return tensors_of(self.path)

    def publish(self, hub, repo="org/model"):
        hub.add(repo, self.path.parent)
        return f"hf://{repo}"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models(**options)` is a model from `write_model`, made once. Only read it."""
    made = {}

    def make(**options):
        if (key := repr(sorted(options.items()))) not in made:
            made[key] = Model(write_model(tmp_path_factory.mktemp("gguf"), **options))
        return made[key]

    return make


@pytest.fixture
def model(models):
    return models()


@pytest.fixture
def large(models):
    """75 MB, with tensors over 10 MiB, which llama.cpp itself would cache."""
    return models(layers=2, width=1024, hidden=10240)


@pytest.fixture
def start_worker(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Worker(tmp_path / f"worker{next(numbers)}", **options)
        )


@pytest.fixture
def workers(start_worker):
    return [start_worker(), start_worker()]


@pytest.fixture
def host(tmp_path):
    """A worker's host, with no worker running."""
    folder = tmp_path / "host"
    return SimpleNamespace(folder=folder, cache=folder / "rpc", env={"LLAMA_CACHE": folder})


@dataclass
class Done:
    status: int
    out: bytes
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Commands:
    """`preheat ARGS` in this process, which saves starting Python for each."""

    def __init__(self, capture):
        self._capture = capture

    def preheat(self, *words, env=(), status=0):
        self._capture.readouterr()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
            patch.setattr(sys, "argv", ["preheat", *map(str, words)])
            for name, value in dict(env).items():
                patch.setenv(name, str(value))
            _cli.main()
        out, err = self._capture.readouterr()
        done = Done(ended.value.code or 0, tokens_in(out), err.decode(errors="replace"))
        assert done.status == status, done.err
        return done

    def __call__(self, *words, **options):
        return self.preheat("llama", *words, **options)

    def on(self, worker, *words, **options):
        """On a worker's host, which has a Preheat cache of its own."""
        env = worker.env | {"PREHEAT_CACHE": worker.folder / "preheat"} | options.pop("env", {})
        return self(*words, env=env, **options)

    def run(self, source, workers, *arguments, own=("--tensor-split", "1,1"), **options):
        rpc = ",".join(worker.address for worker in workers)
        return self("run", source, "--rpc", rpc, *own, "--", *completion(*arguments), **options)

    def seed(self, source, workers, *words, **options):
        for place, worker in enumerate(workers):
            share = ("--stage", f"{place}/{len(workers)}")
            own = [str(word).format(worker.folder) for word in words]
            self.on(worker, "seed", source, *share, *own, **options)


@pytest.fixture
def llama(capfdbinary):
    return Commands(capfdbinary)
