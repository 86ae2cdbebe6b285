"""A source, taken apart, and its canonical form."""

import os
import posixpath
import re
from dataclasses import dataclass, field, replace
from typing import Literal
from urllib.parse import quote, unquote

Scheme = Literal["hf", "preheat", "s3", "gs", "az", "http", "local"]

TEMPLATE = "{layer_id}"
REMOTE = re.compile(r"(hf|preheat|s3|gs|az|https?)://")
"""How the canonical form of a remote source starts."""
COMMIT = re.compile(r"[0-9a-f]{40}")
FINGERPRINT = re.compile(r"[0-9a-f]{32}")
# The revisions whose slashes can be told from those of a path.
REF = re.compile(r"refs/(?:pr|convert|heads|tags)/[^/:@%]+")
# A variant holds a letter, so that a folder named after a time of day is not one.
_VARIANT = re.compile(r":((?=[\w.-]*[A-Za-z])\w[\w.-]{0,63})$")
_PIN = re.compile(r"@([0-9a-fA-F]{32})$")
BINARY_SUFFIXES = (
    *(".safetensors", ".sft", ".gguf", ".ggml", ".bin", ".pt", ".pth", ".ckpt", ".onnx"),
    *(".onnx_data", ".h5", ".msgpack", ".npz", ".npy", ".tflite", ".pkl", ".zip", ".tar", ".gz"),
)
_FILE_SUFFIXES = (*BINARY_SUFFIXES, ".json", ".txt", ".md", ".yaml", ".yml", ".jinja")


@dataclass(frozen=True, slots=True)
class Source:
    """What the user asked for. `str` gives a form that parses back and holds no credential."""

    scheme: Scheme
    base: str
    """`SCHEME://org/name`, or the URL or absolute path of a folder, with no trailing slash."""
    path: str = ""
    """Inside `base`, decoded but for `%2F`. Outside a repo: a file, a template or empty."""
    revision: str = ""
    variant: str = ""
    query_hash: str = ""
    """Stands for those parameters of an http URL that may choose the file."""
    userinfo: str = field(default="", repr=False, compare=False)
    query: str = field(default="", repr=False, compare=False)
    typed_path: str = field(default="", repr=False, compare=False)
    """`path` as an http URL spelt it, since a signature may cover the spelling."""

    @property
    def is_repo(self) -> bool:
        """Whether it has a name, branches and commits: on the hub, or a server's own."""
        return self.scheme in ("hf", "preheat")

    @property
    def repo(self) -> str:
        """`org/name`."""
        return self.base.partition("://")[2]

    def under(self, scheme: Scheme) -> "Source":
        """The repo of the same name, on the hub or on the servers."""
        return replace(self, scheme=scheme, base=f"{scheme}://{self.repo}")

    @property
    def name(self) -> str:
        """What a snapshot of this source is called."""
        return self.base if self.is_repo else self._location() + self._query_mark()

    @property
    def is_pinned(self) -> bool:
        return bool((COMMIT if self.is_repo else FINGERPRINT).fullmatch(self.revision))

    def at(self, revision: str) -> "Source":
        return replace(self, revision=revision)

    def within(self, path: str, variant: str = "") -> "Source":
        """The source for `path`, which is relative to `base`, at the same revision.

        Outside a repo, `base` moves down to the folder that `path` names or lies in.
        """
        path = path.strip("/")
        if self.is_repo or path == self.path:
            return replace(self, path=path, variant=variant)
        if self.scheme == "local":
            is_file = is_local_file(os.path.join(self.base, path))
        else:
            is_file = looks_like_file(self.scheme, path)
        folder, path = split_folder(path, is_file=is_file)
        base = self.join(folder)
        return replace(self, base=base, path=path, variant=variant, typed_path="")

    def join(self, path: str) -> str:
        """The URL or absolute path of `path`, with no credential."""
        if self.scheme == "http":
            path = quote(path, safe="/+,=", errors="surrogateescape")
            path = path.replace(quote(TEMPLATE), TEMPLATE).replace("%252F", "%2F")
        return f"{self.base.rstrip('/')}/{path}" if path else self.base

    def __str__(self) -> str:
        variant = f":{self.variant}" if self.variant else ""
        if not self.is_repo:
            pin = f"@{self.revision}" if self.revision else ""
            return self._location() + variant + self._query_mark() + pin
        text = self.base
        # Without an `@`, a path could read as a page's, or as the name of a repo with no owner.
        is_page = self.path.startswith(("tree/", "blob/", "resolve/"))
        if self.revision or is_page or (self.path and "/" not in self.repo):
            is_ref = REF.fullmatch(self.revision)
            text += "@" + (self.revision if is_ref else quote(self.revision, safe=""))
        if self.path:
            misread = split_variant(self.path)[1] or self.path[-1].isspace()
            text += f"/{self.path}/" if misread else f"/{self.path}"
        return text + variant

    def _location(self) -> str:
        """Base and path, with a trailing slash only where a folder would be misread without."""
        text = self.join(self.path)
        if text[-1].isspace():
            return text + "/"
        if self.scheme == "local":
            return text
        inside = text.partition("://")[2].partition("/")[2]
        misread = looks_like_file(self.scheme, inside) or split_marks(inside)[0] != inside
        is_bare_host = not inside and bool(self.variant or self.revision)
        return text + "/" if not self.path and (misread or is_bare_host) else text

    def _query_mark(self) -> str:
        return f"?~{self.query_hash}" if self.query_hash else ""


def looks_like_file(scheme: Scheme, path: str) -> bool:
    """Whether the last part of a path that cannot be looked at names a file."""
    name = path.rpartition("/")[2].lower()
    if scheme == "http":
        # An extension starts with a letter: `llama-3.1` and `qwen2.5-0.5b` are folders.
        return re.search(r".\.[a-z][a-z0-9_]*$", unquote(name)) is not None
    return name.endswith(_FILE_SUFFIXES)


def is_local_file(path: str) -> bool:
    return not os.path.isdir(path) if os.path.exists(path) else looks_like_file("local", path)


def split_folder(path: str, *, is_file: bool) -> tuple[str, str]:
    """The folder, and the file or template inside it."""
    if TEMPLATE in path:
        folder = posixpath.dirname(path[: path.index(TEMPLATE)])
        return folder, path[len(folder) :].strip("/")
    return posixpath.split(path) if is_file else (path, "")


def split_variant(text: str) -> tuple[str, str]:
    found = _VARIANT.search(text)
    if not found or found[1].lower().endswith(_FILE_SUFFIXES):
        return text, ""
    return text[: found.start()], found[1]


def split_pin(text: str) -> tuple[str, str]:
    found = _PIN.search(text)
    return (text[: found.start()], found[1].lower()) if found else (text, "")


def split_marks(text: str) -> tuple[str, str, str]:
    """Take a final `@HEX` and `:variant` off, in either order: (rest, revision, variant)."""
    text, revision = split_pin(text)
    text, variant = split_variant(text)
    if not revision:
        text, revision = split_pin(text)
    return text, revision, variant
