"""What the adapters share: a model's small files as a folder, and work beside the download."""

import contextlib
import gc
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from preheat import _formats
from preheat._cache import Cache, OpenedModel, core_of
from preheat._cache.cache import Location
from preheat._errors import Error, FormatError, FrameworkError, NotFoundError, UsageError
from preheat._formats.names import join, suffix
from preheat._frameworks import Target
from preheat._origins import Source, parse_source
from preheat._selection import Selection
from preheat._system import disk
from preheat._system.threads import parallel
from preheat._transfer import SMALL_READS, CallContext, ProgressOption, watched
from preheat._units import printable, shown

T = TypeVar("T")

CONFIG = "config.json"
CONFIG_FILES = (CONFIG, "generation_config.json", "hf_quant_config.json")
TOKENIZER_FILES = (
    *(CONFIG, "*token*.json", "*vocab*", "merges.txt", "tekken.json", "*chat_template*"),
    *("*.model", "*.model.v[0-9]*", "*.tiktoken", "*.spm", "*.codes", "*.tokenizer"),
    *("dict.txt", "emoji.json", "normalizer.json", "byte_maps.json"),
)


class PinnedName(str):
    """A model's name for transformers, which here stands for the very version that was loaded."""

    source: Source

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # a saved model must open without Preheat


def with_code(globs: Iterable[str], trusted: bool) -> tuple[str, ...]:
    """A model's own code is not even fetched unless it is trusted."""
    return (*globs, "*.py") if trusted else tuple(globs)


def require(package: str, extra: str) -> None:
    """Fails before anything is fetched, and imports nothing."""
    if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
        raise FrameworkError(f"{package} is not installed. Run `pip install 'preheat[{extra}]'`.")


def internal(owner: Any, name: str) -> Any:
    """A part of a library that has no public equal, and that a later version may drop."""
    if (found := getattr(owner, name, None)) is None:
        raise unsupported(getattr(owner, "__module__", owner.__name__), f"it has no {name}")
    return found


def unsupported(module: str, why: str) -> FrameworkError:
    package = module.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "")
    return FrameworkError(
        f"Preheat does not work with {package} {version}: {why}. Upgrade Preheat, or give "
        f"{package} the folder that `preheat.pull` returns."
    )


def with_opened(
    source: Location,
    cache: Cache | None,
    progress: ProgressOption,
    action: Callable[[OpenedModel, CallContext], T],
) -> T:
    if cache is not None and not isinstance(cache, Cache):
        raise UsageError(f"Cannot use cache {shown(cache)}. Give a preheat.Cache(path).")
    parsed = source.source if isinstance(source, PinnedName) else parse_source(source)
    core = core_of(cache)
    with watched(progress, str(parsed)) as call:
        return core.run(parsed, call, lambda opened: action(opened, call))


def load_beside(
    opened: OpenedModel,
    call: CallContext,
    prepare: Callable[[], T],
    *,
    framework: str,
    selection: Selection,
    verify: bool,
) -> tuple[dict[str, Any], T]:
    """The tensors, and the result of `prepare()`, which is called while they arrive."""
    for path in opened.checkpoint(call).shards.paths:
        if suffix(path) in (".gguf", ".bin"):
            raise FormatError(
                f"{path} is not a safetensors file, and a model is built only from those. "
                "Give the original checkpoint, or take the tensors with `preheat.load`."
            )
    prepared: list[T] = []

    def meanwhile() -> None:
        with _no_collections():
            prepared.append(prepare())
            # transformers runs on unaligned tensors where they lie, as gpt2's are: no copy.
            target.framework().aligns = framework != "torch"

    target = Target(framework, meanwhile=meanwhile)
    tensors = opened.model(target, call)._load(selection, verify, call)
    target.framework()  # a model without files never asks for it
    return tensors, prepared[-1]


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """The imports make a million objects that stay. Searching them for garbage again and again
    takes a tenth of their time, and stops the download's threads while it lasts."""
    if not gc.isenabled() or "transformers.modeling_utils" in sys.modules:
        yield
        return
    try:
        gc.disable()
        yield
        if not gc.get_freeze_count():  # what the program has frozen stays so
            gc.freeze()
            gc.unfreeze()  # they are now in the oldest generation, without having been searched
    finally:
        gc.enable()


class ConfigFolder:
    """Copies of those small files that match `globs`, for libraries that want a path.

    It is removed once nothing refers to it. It never holds weights, so none are read unchecked.
    """

    def __init__(self, opened: OpenedModel, call: CallContext, globs: Iterable[str]) -> None:
        self.source = str(opened.source)
        with disk.explained(tempfile.gettempdir()):
            root = tempfile.mkdtemp(prefix="preheat-")
        weakref.finalize(self, _remove, root, os.getpid())
        # transformers names a model's own code after its folder, so the name is the same each time.
        self.path = Path(root, f"model_{opened.id[:12]}")
        with disk.explained(root):
            self.path.mkdir()
        content, choice, globs = opened.content, opened.choice, list(globs)
        start = join(choice.folder, "")
        names = {
            path: path.removeprefix(start)
            for path in (join(choice.folder, CONFIG), *choice.extras)
            if path.startswith(start) and path in content.files
        }

        def copy(path: str) -> None:
            data = content.parse(content.files[path], call, _cleaned)
            with disk.explained(root):
                (self.path / names[path]).parent.mkdir(parents=True, exist_ok=True)
                (self.path / names[path]).write_bytes(data)

        wanted = [path for path, name in names.items() if _is_wanted(name, globs)]
        opened.register()
        parallel(copy, wanted, SMALL_READS)
        self.names = {names[path] for path in wanted}

    def keep_for(self, owner: object) -> None:
        """A tokenizer reads its files again when it is saved."""
        weakref.finalize(owner, lambda folder: None, self)

    def config(self) -> Mapping[str, Any]:
        if CONFIG not in self.names:
            raise NotFoundError(
                f"{self.source} has no {CONFIG}, which says what model to build. Put one beside "
                "the weights, or take the tensors alone with `preheat.load`."
            )
        found: Mapping[str, Any] = json.loads((self.path / CONFIG).read_bytes())
        return found

    @contextlib.contextmanager
    def explained(self, what: str, library: str) -> Iterator[None]:
        """The libraries raise every kind of error, and name this folder for the source."""
        try:
            yield
        except (Error, MemoryError, Warning):
            raise
        except Exception as error:
            lines = str(error).replace(str(self.path), self.source).strip().splitlines()
            why = printable(" ".join(lines[:3])[:500])
            kind = FrameworkError if isinstance(error, ImportError) else FormatError
            raise kind(
                f"{library} cannot build {what} of {self.source}: {type(error).__name__}: {why}\n"
                f"Check the options and the model's files; a new model may need a newer {library}."
            ) from error

    def require_tokenizer(self) -> None:
        """Without its files, transformers would make a tokenizer that knows no words."""
        if not any(_is_wanted(name, TOKENIZER_FILES) for name in self.names - {CONFIG}):
            raise NotFoundError(
                f"{self.source} has no tokenizer files. Give the model's folder, with its "
                "tokenizer.json, or take the tokenizer from the model that this one was made from."
            )

    def needs_trust(self) -> UsageError:
        return UsageError(
            f"{self.source} is built by Python code of its own. Read that code, and pass "
            "trust_remote_code=True to run it."
        )


def _is_wanted(name: str, globs: Iterable[str]) -> bool:
    # Other subfolders hold other models, or this one for other runtimes.
    is_near = name.rpartition("/")[0] in ("", "additional_chat_templates")
    return is_near and any(fnmatchcase(name, glob) for glob in globs)


def _cleaned(path: str, data: bytes) -> bytes:
    """The libraries take only UTF-8 with no byte order mark, and pass over a damaged config."""
    if path.endswith("config.json") and not isinstance(_formats.parse_json(path, data), dict):
        raise FormatError(f"{path} does not hold a JSON object. Copy it from the model again.")
    encoding = json.detect_encoding(data)
    # Only JSON's encoding can be told without a mark: a vocabulary may start with a zero byte.
    is_marked = encoding in ("utf-8-sig", "utf-16", "utf-32") and path.endswith((".jinja", ".txt"))
    if is_marked or (encoding != "utf-8" and path.endswith(".json")):
        with contextlib.suppress(UnicodeError):
            return data.decode(encoding).encode()
    return data


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:  # a fork's parent still needs it
        shutil.rmtree(folder, ignore_errors=True)
