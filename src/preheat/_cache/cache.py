"""The front door: `Cache`, and the calls that need none."""

import builtins
import functools
import inspect
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from preheat._cache import filling, inventory, upkeep
from preheat._cache.core import CacheCore
from preheat._cache.following import Follower, follow_models, in_use
from preheat._cache.inventory import CachedModel
from preheat._cache.opened import OpenedModel
from preheat._cache.settings import Settings
from preheat._cache.verify import Verification, verify
from preheat._formats.pulling import FileFilter, Globs
from preheat._frameworks import Target
from preheat._model import Model, Stream
from preheat._origins import parse_source
from preheat._selection import Layers, Names, Selection, Stage
from preheat._store import Store, wait_for_writes
from preheat._transfer import CallContext, Job, Priority, ProgressOption, new_call, watched

Location = str | os.PathLike[str]


class Cache:
    """A store with its settings. Each argument that is left out is read from the environment.

    Any number of threads and processes may use one folder at once.
    """

    def __init__(
        self,
        path: Location | None = None,
        *,
        max_size: int | str | None = None,
        policy: str | None = None,
        servers: str | Iterable[str] | None = None,
        store: Store | None = None,
        offline: bool | None = None,
        hf_token: str | None = None,
    ) -> None:
        self._core = CacheCore(
            Settings.read(path, max_size, policy, servers, offline, hf_token), store
        )
        self._store = store

    def __getstate__(self) -> tuple[Settings, Store | None]:
        return self._core.settings, self._store

    def __setstate__(self, state: tuple[Settings, Store | None]) -> None:
        self._core, self._store = CacheCore(*state), state[1]

    def __repr__(self) -> str:
        return f"<preheat.Cache {self.path}>"

    @property
    def path(self) -> Path:
        """The disk store's folder."""
        return self._core.settings.path

    def load(
        self,
        source: Location,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        framework: str = "torch",
        device: object = "cpu",
        verify: bool = False,
        progress: ProgressOption = None,
    ) -> dict[str, Any]:
        """The selected tensors, by name, fetching only those that are not cached.

        `layers` gives those layers alone; `stage` gives all that one stage of a pipeline needs;
        `names` takes globs. `verify` hashes cached bytes again. Writing to a tensor changes
        nothing but that tensor.
        """
        selection = Selection.of(layers=layers, stage=stage, names=names, stack=stack)
        parsed, target = parse_source(source), Target(framework, device)
        with watched(progress, str(parsed)) as call:
            return self._core.run(
                parsed, call, lambda it: it.model(target, call)._load(selection, verify, call)
            )

    def stream(
        self,
        source: Location,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        framework: str = "torch",
        device: object = "cpu",
        verify: bool = False,
        progress: ProgressOption = None,
    ) -> Iterator[tuple[str, Any]]:
        """Like `load`, but yields `(name, tensor)` in layer order while the rest arrives.

        What it yields is provisional until it ends: it raises then if a file fails its hash.
        """
        selection = Selection.of(
            layers=layers, stage=stage, names=names, stack=stack, by_layer=True
        )
        parsed, target = parse_source(source), Target(framework, device)

        def begin(
            opened: OpenedModel, call: CallContext
        ) -> tuple[OpenedModel, Iterator[tuple[str, Any]]]:
            return opened, opened.model(target, call)._stream(selection, verify, call)

        def items() -> Generator[tuple[str, Any], None, None]:
            with watched(progress, str(parsed)) as call:
                opened, rest = self._core.run(parsed, call, lambda opened: begin(opened, call))
                with opened:
                    yield from rest

        return Stream(items())

    def pull(
        self,
        source: Location,
        *,
        all: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        weights: bool = True,
        verify: bool = False,
        progress: ProgressOption = None,
    ) -> Path:
        """Fetch the whole model. Returns a folder of its files, which any program can open.

        It leaves out second copies of the weights and training state, and says so on stderr.
        `all` takes those too, and `include` those that match a glob. What matches `exclude` is
        never fetched. Without `weights`, it fetches only the small files, such as the config and
        the tokenizer.
        """
        parsed, wanted = parse_source(source), FileFilter.of(all, include, exclude)
        pull = filling.pull if weights else filling.pull_small
        with watched(progress, str(parsed)) as call:
            return self._core.run(parsed, call, lambda it: pull(it, call, wanted, verify=verify))

    def push(
        self,
        model: Location | Mapping[str, Any],
        dest: Location,
        *,
        tag: str | None = None,
        keep: int | None = None,
        files: Location | None = None,
        all: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        progress: ProgressOption = None,
    ) -> str:
        """Publish a source, or a dict of tensors, as a new revision. Returns its pinned source.

        `dest` is `preheat://org/name`, a bucket prefix or a folder. `tag` also names the revision,
        and `keep` then removes all but that many. With tensors, `files` is a source whose config
        and tokenizer go along. Of a source, it takes the files that `pull` takes.
        """
        from preheat._cache.files import pushing

        place, wanted = pushing.parse_target(dest), FileFilter.of(all, include, exclude)
        with watched(progress, str(place)) as call:
            options: dict[str, Any] = {"tag": tag, "keep": keep, "files": files}
            return str(pushing.push(self._core, model, place, call, wanted, **options).source)

    def preload(
        self,
        source: Location,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        progress: ProgressOption = False,
    ) -> Job:
        """Start fetching a selection into the cache, and return at once. It gives way to loads."""
        selection = Selection.of(layers=layers, stage=stage, names=names, stack=stack)
        parsed = parse_source(source)
        call = new_call(progress, str(parsed), Priority.BACKGROUND)
        return Job(
            call,
            lambda: self._core.run(parsed, call, lambda it: filling.preload(it, selection, call)),
        )

    def open(
        self,
        source: Location,
        framework: str = "torch",
        device: object = "cpu",
        *,
        backend: str = "mmap",
    ) -> Model:
        """The model, from its headers alone. It takes the arguments of safetensors' `safe_open`.

        `backend` changes nothing: tensors are mapped, and behave as copies would.
        """
        parsed, target = parse_source(source), Target(framework, device)

        def read(opened: OpenedModel) -> Model:
            if not opened.choice.layer_ids:  # a layer a file: only those that are needed
                opened.checkpoint(call).listed_weight_map(call)
            opened.settle({})
            model = opened.model(target, call)
            model._in_use = in_use(opened)
            return model

        with watched(False, "") as call:
            return self._core.run(parsed, call, read)

    def follow(
        self,
        source: Location,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        framework: str = "torch",
        device: object = "cpu",
        check_every: float | None = None,
        progress: ProgressOption = None,
    ) -> Follower[Model]:
        """The source's newest version, and then each newer one, for `for` or `async for`.

        Each is fetched and verified before it is given; those that came meanwhile are skipped. A
        server tells of a push at once. Other origins are asked every `check_every` seconds.
        """
        selection = Selection.of(layers=layers, stage=stage, names=names, stack=stack)
        parsed, target = parse_source(source), Target(framework, device)
        return follow_models(self._core, parsed, selection, target, check_every, progress)

    def list(self) -> builtins.list[CachedModel]:
        """What is cached, a revision of a model each, once this process's writes have ended."""
        wait_for_writes()
        return inventory.describe(self._core, inventory.held_models(self._core))

    def remove(self, source: Location) -> int:
        """Remove a model: every revision, unless one is named. Returns the bytes freed.

        Tensors that are in use stay valid, and so do files that another model has too.
        """
        return upkeep.remove(self._core, parse_source(source)).freed

    def verify(
        self, source: Location | None = None, *, repair: bool = False
    ) -> builtins.list[Verification]:
        """Hash one cached model again, or all. `repair` fetches the blocks that are wrong."""
        wait_for_writes()
        models = inventory.held_models(self._core)
        if source is not None:
            models = inventory.matching(self._core, parse_source(source), models)
        with watched(False, "") as call:
            return verify(self._core, models, call, repair=repair)

    def export(
        self,
        source: Location,
        dest: Location,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        all: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        link: bool = False,
        force: bool = False,
        progress: ProgressOption = None,
    ) -> Path:
        """Write the model's own files to the folder `dest`, or a selection as safetensors.

        It takes the files that `pull` takes with the same `all`, `include` and `exclude`.
        With `link`, the files are read-only hard links into the cache, and take no more space.
        A file in `dest` that has other contents is replaced only with `force`.
        """
        from preheat._cache.files.drafts import copying
        from preheat._cache.files.export import export

        selection = Selection.of(layers=layers, stage=stage, names=names, stack=stack)
        parsed, wanted = parse_source(source), FileFilter.of(all, include, exclude)
        wanted.check(selection)

        def write(opened: OpenedModel) -> Path:
            return export(opened, dest, selection, wanted, call, link=link, force=force)

        with watched(progress, str(parsed)) as call:
            return copying(self._core, parsed, call, write)


def core_of(cache: Cache | None = None) -> CacheCore:
    """For the floors above: what lies behind a user's cache, or behind the environment's."""
    return (cache or Cache())._core


P = ParamSpec("P")
R = TypeVar("R")


def _on_default_cache(method: Callable[Concatenate[Cache, P], R]) -> Callable[P, R]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return method(Cache(), *args, **kwargs)

    signature = inspect.signature(method)
    parameters = list(signature.parameters.values())[1:]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call.__qualname__, call.__module__ = call.__name__, "preheat"
    return call


# Each works on the cache that the environment describes at that moment.
load = _on_default_cache(Cache.load)
stream = _on_default_cache(Cache.stream)
pull = _on_default_cache(Cache.pull)
push = _on_default_cache(Cache.push)
preload = _on_default_cache(Cache.preload)
open = _on_default_cache(Cache.open)
follow = _on_default_cache(Cache.follow)
