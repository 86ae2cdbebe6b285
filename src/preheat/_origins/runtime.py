"""obstore, loaded when it is first needed, and usable in a forked child.

obstore keeps one runtime for the process, whose threads a fork does not copy: in the child, every
request would wait for ever. So the child loads a second copy of the extension, with its own.
"""

import importlib
import importlib.machinery
import importlib.util
import math
import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from preheat._errors import OriginError
from preheat._origins.settings import ca_bundles, path_setting

_EXTENSION = "obstore._obstore"
# More buckets than a process works with at once.
_MAX_CLIENTS = 64
# obstore's limit on a whole request, which must never end a slow one: silences are bounded.
_NO_LIMIT = timedelta(days=7)

_lock = threading.Lock()
_module: Any = None
_is_inherited = False
_clients: dict[object, Any] = {}
# The parent's clients are kept for ever: dropping one would call on the dead runtime.
_inherited: list[object] = []


@dataclass(frozen=True)
class Access:
    """How to reach one bucket, and as whom."""

    kind: str
    """The name of obstore's class."""
    bucket: str
    url: str
    """The bucket's own URL, to which a key is added."""
    config: Mapping[str, str] = field(repr=False)
    advice: str
    """What to do when access is refused."""
    provider: Callable[[], Any] | None = field(default=None, repr=False)
    plain_query: str | None = field(default=None, repr=False)
    """Where a plain URL reads an object with no signing: its query, or an empty string."""
    can_sign: bool = True
    """False where trying would only ask some service, the metadata service even, in vain."""
    uses_metadata: bool = False
    """The credentials are the machine's own, from its cloud's metadata service."""


@dataclass(frozen=True, repr=False)
class Fixed:
    """A provider of credentials that never change. With one, obstore looks for no others."""

    fields: tuple[tuple[str, str | None], ...]

    @classmethod
    def of(cls, **fields: str | None) -> "Fixed":
        return cls(tuple(fields.items()))

    def __call__(self) -> dict[str, object]:
        return {"expires_at": None, **dict(self.fields)}


def obstore() -> Any:
    """The extension module: obstore's functions, and its classes in `_store`."""
    global _module
    with _lock:
        if _module is None:
            _module = _second_copy() if _is_inherited else importlib.import_module(_EXTENSION)
        return _module


def client(access: Access, timeout: float, *, retries: int = 0) -> Any:
    """obstore's object for a bucket. It holds connections and credentials, so it is shared."""
    options: dict[str, Any] = {
        "allow_http": True,  # Only an endpoint that the user set can be http.
        "connect_timeout": timedelta(seconds=math.ceil(timeout)),
        "read_timeout": timedelta(seconds=math.ceil(timeout)),
        "timeout": _NO_LIMIT,
    }
    bundles = (*ca_bundles(), path_setting("AWS_CA_BUNDLE"))
    # obstore reads the environment too.
    environment = frozenset(
        item
        for item in os.environ.items()
        if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")) or item[0].upper().endswith("_PROXY")
    )
    config = frozenset(access.config.items())
    key = (access.url, config, access.provider, math.ceil(timeout), retries, bundles, environment)
    if (found := _clients.get(key)) is not None:
        return found
    if access.url.startswith("https:") and (certificates := _certificates(bundles)):
        options["root_certificate"] = certificates
    backoff = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=10)}
    made = getattr(obstore()._store, access.kind)(
        access.bucket,
        config=dict(access.config),
        client_options=options,
        retry_config={
            "max_retries": retries,
            "retry_timeout": timedelta(minutes=3),
            "backoff": {**backoff, "base": 2},
        },
        credential_provider=access.provider,
    )
    if len(_clients) >= _MAX_CLIENTS:
        _clients.clear()
    return _clients.setdefault(key, made)


def _certificates(bundles: tuple[str, ...]) -> bytes:
    """What to trust besides the system's authorities, which obstore finds itself."""
    import certifi

    paths = [path for path in dict.fromkeys(bundles) if os.path.isfile(path)] or [certifi.where()]
    return b"\n".join(Path(path).read_bytes() for path in paths)


def _second_copy() -> Any:
    import tempfile

    code = Path(sys.modules[_EXTENSION].__file__ or "").read_bytes()
    try:
        if memfd_create := getattr(os, "memfd_create", None):  # Works where /tmp is noexec.
            # The descriptor stays open, as the loader would take a reused name for this copy.
            descriptor = memfd_create("obstore")
            with open(descriptor, "wb", closefd=False) as copy:
                copy.write(code)
            return _load(f"/proc/self/fd/{descriptor}")
    except (OSError, ImportError):
        pass
    try:
        with tempfile.NamedTemporaryFile(suffix=".so") as named:
            named.write(code)
            named.flush()
            return _load(named.name)
    except (OSError, ImportError) as error:
        raise OriginError(
            f"Cannot reach buckets from this forked process ({error}). Set TMPDIR to a folder "
            "that allows programs, or start the process with the `spawn` method."
        ) from error


def _load(path: str) -> Any:
    # The extension registers its submodules by name. Other users of obstore keep the first copy's.
    first = {name: sys.modules[name] for name in list(sys.modules) if name.startswith("obstore.")}
    try:
        loader = importlib.machinery.ExtensionFileLoader(_EXTENSION, path)
        spec = importlib.machinery.ModuleSpec(_EXTENSION, loader, origin=path)
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module
    finally:
        sys.modules.update(first)


def _after_fork() -> None:
    global _lock, _module, _is_inherited, _clients
    _inherited.append((_module, _clients))
    _lock, _module, _clients = threading.Lock(), None, {}
    _is_inherited = _EXTENSION in sys.modules


os.register_at_fork(after_in_child=_after_fork)
