"""What the plug-ins for vLLM and SGLang share. It imports neither.

An engine reads the config and the tokenizer from a folder before it asks for weights. So its model
becomes a folder of the small files, and each rank later gets its own tensors from the version that
the folder was made of.
"""

import enum
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from preheat._cache import Cache, OpenedModel, core_of, filling
from preheat._cache.following import move_on_to
from preheat._errors import Error, UsageError
from preheat._formats.names import suffix
from preheat._formats.pulling import FileFilter
from preheat._frameworks import Target
from preheat._manifest import TensorInfo
from preheat._model.held_lease import HeldLease
from preheat._origins import Source, parse_source
from preheat._selection import Selection
from preheat._transfer import CallContext, Job, Priority, watched
from preheat._units import shown

T = TypeVar("T")
NameFilter = Callable[[str], bool]

FOLDERS = "preheat_folders"
"""The key, in an engine's `model_loader_extra_config`, of each folder's `EngineModel`."""

# These say who saved the model, and nothing of what it computes.
_INCIDENTAL = {"transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"}
_CONVERTIBLE = ("F16", "BF16", "F32")
_NUMBERED = re.compile(r".*\.\d+")


class EngineModel(NamedTuple):
    """One version of a model, as plain strings that an engine can hand to its workers."""

    text: str
    """Without the revision. A URL is as it was typed, since its login may be in it."""
    revision: str

    @staticmethod
    def asked(typed: str, revision: str | None) -> Source:
        """`revision` is the engine's option for a branch, a tag or a commit."""
        source = parse_source(typed)
        if revision and source.revision not in ("", revision):
            raise UsageError(f"{source} names a revision, so leave out --revision.")
        return source.at(revision) if revision and source.scheme != "local" else source

    @classmethod
    def of(cls, typed: str, pinned: Source) -> Self:
        return cls(typed if pinned.scheme == "http" else str(pinned.at("")), pinned.revision)

    @classmethod
    def pin(cls, typed: str, revision: str | None, cache: Cache) -> Self:
        with watched(False, "") as call:
            source = cls.asked(typed, revision)
            return core_of(cache).run(source, call, lambda opened: cls.of(typed, opened.source))

    @property
    def source(self) -> Source:
        return parse_source(self.text).at(self.revision)

    def _run(self, cache: Cache, action: Callable[[OpenedModel, CallContext], T]) -> T:
        source = self.source
        with watched(False, "") as call:
            return core_of(cache).run(source, call, lambda opened: action(opened, call))

    def folder(self, cache: Cache, *, weights: bool = False) -> str:
        pull = filling.pull if weights else filling.pull_small
        return os.fspath(self._run(cache, lambda opened, call: pull(opened, call, FileFilter())))

    def files(self, cache: Cache) -> list[str]:
        """Its safetensors files. With none, the engine has to read a whole `folder` itself."""

        def read(opened: OpenedModel, call: CallContext) -> list[str]:
            paths = [] if opened.choice.why_not else opened.checkpoint(call).shards.paths
            return [path for path in paths if suffix(path) == ".safetensors"]

        return self._run(cache, read)

    def tensors(self, cache: Cache) -> dict[str, TensorInfo]:
        def read(opened: OpenedModel, call: CallContext) -> dict[str, TensorInfo]:
            files = opened.checkpoint(call).pick(Selection(), call).files
            return {info.name: info for infos in files.values() for info in infos}

        return self._run(cache, read)

    def stream(self, cache: Cache, wants: NameFilter) -> Iterator[tuple[str, Any]]:
        model = self._run(cache, lambda opened, call: opened.model(Target("torch"), call))
        with model:
            if names := list(filter(wants, model.keys())):
                yield from model.stream(names=names)

    def preload(self, cache: Cache, wants: NameFilter = bool) -> Job:
        """Start to have the cache keep what `stream` will need, checked."""
        call, source = CallContext(priority=Priority.BACKGROUND), self.source

        def fill(opened: OpenedModel) -> None:
            names = filter(wants, opened.checkpoint(call).weight_map(call))
            filling.fill_selection(opened, Selection.of(names=names), call)

        return Job(call, lambda: core_of(cache).run(source, call, fill))

    def supersede(self, cache: Cache) -> HeldLease:
        """Remove the followed revisions that no process holds any more, and hold this one."""
        return self._run(cache, lambda opened, call: move_on_to(core_of(cache), opened))

    def config(self, cache: Cache) -> Mapping[str, Any]:
        return self._run(cache, lambda opened, call: opened.checkpoint(call).shards.config(call))


class RankState(enum.StrEnum):
    """How far a rank is with some version. Of several ranks' states, the first here counts."""

    FETCHING = "fetching"
    READY = "ready"
    LOADED = "loaded"

    @classmethod
    def of(cls, answers: Collection[str]) -> "RankState":
        """Each rank answers with its state, or with what went wrong."""
        if errors := set(answers) - set(cls):
            raise Error(min(errors))
        return next(state for state in cls if state in answers)


class RankWeights:
    """The version that a rank has loaded, and the next one on its way."""

    def __init__(
        self, version: EngineModel, cache: Cache, wants: NameFilter, *, follows: bool = False
    ) -> None:
        """One that `follows` removes what it has moved on from: its machine may have no other."""
        self.wants, self.version, self._cache, self._follows = wants, version, cache, follows
        self._loaded_lease = version.supersede(cache) if follows else None
        self._next_lease: HeldLease | None = None
        self._shapes, self._config = self._outline(version)
        self._next: tuple[EngineModel, Job] | None = None

    def prepare(self, version: EngineModel, *, wait: bool) -> RankState:
        """Fetch this rank's share of `version`. Raises if that fails, or if it would not fit."""
        if version == self.version:
            return RankState.LOADED
        if self._next is None or self._next[0] != version:

            def fetch() -> None:
                self._next_lease = version.supersede(self._cache) if self._follows else None
                self._check(version)
                version.preload(self._cache, self.wants).wait()

            self._next = version, Job(CallContext(), fetch)
        job = self._next[1]
        if not wait and not job.done():
            return RankState.FETCHING
        try:
            job.wait()
        except BaseException:
            self._next = None
            raise
        return RankState.READY

    def _outline(self, version: EngineModel) -> tuple[set[tuple[Any, ...]], Mapping[str, Any]]:
        shapes = {
            (name, info.shape, "float" if info.dtype in _CONVERTIBLE else info.dtype)
            for name, info in version.tensors(self._cache).items()
        }
        return shapes, version.config(self._cache)

    def _check(self, version: EngineModel) -> None:
        """Only values that both configs give count: each transformers saves other defaults."""
        shapes, config = self._outline(version)
        keys = (self._config.keys() & config.keys()) - _INCIDENTAL
        tensors = [name for name, *_ in shapes ^ self._shapes]
        values = [key for key in keys if self._config[key] != config[key]]
        if tensors or values:
            what = f"tensor {shown(min(tensors))}" if tensors else f"config's {shown(min(values))}"
            raise UsageError(
                f"{version.source} is not new weights for the running model: its {what} differs. "
                "Restart the engine to serve it."
            )


def stage_filter(model: Any, placeholder: type, config: Any) -> NameFilter:
    """Whether a rank of a pipeline may need a tensor, going by the `placeholder`s in its model.

    What cannot be placed for certain is fetched: a missing weight need not be an error.
    """
    absent = [name for name, module in model.named_modules() if isinstance(module, placeholder)]
    if getattr(config, "tie_word_embeddings", True):  # a head may be filled from the embedding
        absent = list(filter(_NUMBERED.fullmatch, absent))
    prefixes = tuple(f"{name}." for name in absent)
    children = [name for name, _ in model.named_children()]

    def wants(name: str) -> bool:
        # GPT-2 and others are saved without the name of their outermost module.
        is_bare = name.partition(".")[0] not in children
        forms = [f"{child}.{name}" for child in children[:1]] if is_bare else [name]
        return not any(form.startswith(prefixes) for form in forms)

    return wants


def models_in(folders: Mapping[str, Iterable[str]]) -> dict[str, EngineModel]:
    """The value of `FOLDERS`, which may have been through JSON."""
    return {folder: EngineModel(*fields) for folder, fields in folders.items()}
