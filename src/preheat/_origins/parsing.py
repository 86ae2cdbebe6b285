"""Sources as people type them. No message here repeats text that may hold a credential."""

import os
import re
from dataclasses import replace
from urllib.parse import quote, unquote, urlsplit

from preheat._errors import NoSuchPathError, UsageError
from preheat._http.urls import URL_SAFE, is_credential, may_misread_password, place_of
from preheat._manifest import file_key, is_safe_path
from preheat._origins import hub_settings
from preheat._origins.revisions import POINTER, check_tag, split_tag
from preheat._origins.source import (
    COMMIT,
    FINGERPRINT,
    REF,
    TEMPLATE,
    Scheme,
    Source,
    is_local_file,
    looks_like_file,
    split_folder,
    split_marks,
    split_pin,
    split_variant,
)

_FORMS = (
    "Write hf://org/name[@revision][/path], s3://bucket/prefix, gs://bucket/prefix, "
    "az://container/prefix, https://host/model.safetensors, preheat://org/name, or a local path."
)
_HUB_FORM = "Write hf://org/name, hf://org/name@revision or hf://org/name/path."
_BUCKETS: dict[str, Scheme] = {
    "s3": "s3",
    "s3a": "s3",
    "s3n": "s3",
    "gs": "gs",
    "gcs": "gs",
    "az": "az",
    "azure": "az",
    "abfs": "az",
    "abfss": "az",
    "wasb": "az",
    "wasbs": "az",
}
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co")
_HUB_VIEWS = ("tree", "blob", "resolve", "raw", "commit")
_REPO = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
# One slash is what `pathlib.Path` leaves of a URL's two.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://?(.*)")
_QUOTES = ("''", '""', "``", "<>", "\u201c\u201d", "\u2018\u2019")
# Longer than any path or signed URL.
_MAX_LENGTH = 16_384


def parse_source(text: str | os.PathLike[str]) -> Source:
    """Understand a source. This looks at the local disk, and never at the network."""
    typed = _clean(text)
    if url := _URL.fullmatch(typed):
        return _from_url(url[1].lower(), url[2])
    if source := _existing(os.path.expanduser(typed)):
        return source
    first, _, rest = typed.partition("/")
    if first.lower() in _HUB_HOSTS:
        return _from_url("https", typed)
    has_secret = re.search(r"\?.*=|:[^/]*@[^/]*[./]|^[^/@]*:.*@", typed)
    if has_secret and not typed.startswith((".", "/", "~")):
        raise UsageError(f"The source looks like a URL without its scheme. {_FORMS}")
    is_path = (
        not isinstance(text, str)
        or typed.startswith((".", "/", "~"))
        or "\\" in typed
        or (looks_like_file("local", typed) and "/" not in rest and not (rest and "@" in first))
        or (os.path.isdir(first) and (looks_like_file("local", rest) or "/" in rest.strip("/")))
    )
    if is_path:
        raise _missing(typed)
    return _hub(typed)


def parse_destination(text: str | os.PathLike[str]) -> Source:
    """Understand a folder or a bucket prefix to write to, which need not exist yet."""
    typed = _clean(text)
    if url := _URL.fullmatch(typed):
        scheme, rest = url[1].lower(), url[2]
        if scheme in _BUCKETS:
            return _bucket(_BUCKETS[scheme], rest.rstrip("/") + "/")
        if scheme != "file":
            raise UsageError(
                f"Cannot write to {scheme}:// sources. Give a local folder, or an s3://, gs:// or "
                "az:// prefix."
            )
        typed = _file_url_path(rest)
    base, path = split_folder(_absolute(os.path.expanduser(typed)), is_file=False)
    if os.path.exists(base) and not os.path.isdir(base):
        raise UsageError(f"{base} is a file. Give a folder to write to.")
    return Source("local", base, path)


def at_revision(source: Source, revision: str) -> Source:
    """The source as if `@revision` were written in it: a branch, a tag, a commit or a pin."""
    if not revision.isprintable() or not revision.strip():
        raise UsageError("The revision is empty, or holds a control character.")
    if source.is_repo:
        revised = source.at(_hub_source(source.repo, revision, "", "").revision)
    elif FINGERPRINT.fullmatch(revision.lower()):
        revised = source.at(revision.lower())
    elif source.scheme == "http":
        raise UsageError(f"{source} is on a web server, which has no branches or tags.")
    else:
        check_tag(revision)
        revised = replace(source, base=f"{split_tag(source)[0].base}@{revision}", revision="")
    if revised != source and (source.revision or (not source.is_repo and split_tag(source)[1])):
        raise UsageError(f"{source} names a revision already. Leave out one of the two.")
    return revised


def _clean(text: str | os.PathLike[str]) -> str:
    typed = os.fspath(text) if isinstance(text, os.PathLike) else text
    if not isinstance(typed, str):
        raise UsageError(f"A source is a string or a path, not {type(text).__name__}. {_FORMS}")
    if len(typed) > _MAX_LENGTH:
        raise UsageError(f"The source is over {_MAX_LENGTH:,} characters long. {_FORMS}")
    if os.path.exists(typed):
        return typed
    typed = typed.strip().strip("\ufeff\u200b")
    while len(typed) > 1 and typed[0] + typed[-1] in _QUOTES:
        typed = typed[1:-1].strip()
    if not typed:
        raise UsageError(f"The source is empty. {_FORMS}")
    if typed.isprintable():
        return typed
    if re.search(r"[\x00-\x1f\x7f]", typed):
        raise UsageError(f"The source holds a line break or another control character. {_FORMS}")
    if re.search(r"[\ud800-\udc7f\udd00-\udfff]", typed):  # these stand for no byte
        raise _not_text()
    return typed


def _not_text() -> UsageError:
    return UsageError(
        "The source is not valid UTF-8. Check the encoding of the script or terminal it came from."
    )


def _require_text(text: str) -> None:
    """Only a local path may hold bytes that are not UTF-8."""
    if not text.isascii() and re.search(r"[\udc80-\udcff]", text):
        raise _not_text()


def _from_url(scheme: str, rest: str) -> Source:
    if scheme == "hf":
        if rest.partition("/")[0].lower() in _HUB_HOSTS:
            return _web("https", rest)
        return _hub(rest)
    if scheme == "preheat":
        return _hub(rest).under("preheat")
    if scheme in ("http", "https"):
        return _web(scheme, rest)
    if scheme in _BUCKETS:
        return _bucket(_BUCKETS[scheme], rest)
    if scheme == "file":
        path = _file_url_path(rest)
        if source := _existing(path):
            return source
        raise _missing(path)
    raise UsageError(f"Preheat does not read {scheme}:// sources. {_FORMS}")


def _file_url_path(rest: str) -> str:
    if re.match(r"[^/]+:.*@", rest):
        raise UsageError("A file:// URL takes no login. Write file:///path.")
    path = unquote(re.sub(r"^localhost/", "/", rest), errors="surrogateescape")
    if "\0" in path:
        raise UsageError(f"The source holds %00, which no path can. {_FORMS}")
    return os.path.expanduser(path) if path.startswith(("~", ".")) else "/" + path.lstrip("/")


def _absolute(path: str) -> str:
    path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    # Links keep their names (a hub snapshot's files are links), but `..` must go through them.
    above, dots, below = f"/{path.lstrip('/')}/".rpartition("/../")
    folder = os.path.realpath(above + dots) if dots else "/"
    return os.path.normpath(os.path.join(folder, below.lstrip("/")))


def _existing(text: str) -> Source | None:
    """The local source that `text` names, if it is there. A real name wins over `@` and `:`."""
    for path, revision, variant in ((text, "", ""), (*split_pin(text), ""), split_marks(text)):
        if path and os.path.exists(split_folder(path, is_file=False)[0] or "."):
            path = _absolute(path)
            base, path = split_folder(path, is_file=is_local_file(path))
            if TEMPLATE in path:
                path, revision, variant = split_marks(path)
            return Source("local", base, path, revision, variant)
    path, revision, variant = split_marks(text)
    prefix, tag = split_tag(tagged := Source("local", _absolute(path), "", revision, variant))
    return tagged if tag and os.path.isfile(prefix.join(POINTER)) else None


def _missing(path: str) -> NoSuchPathError:
    return NoSuchPathError(
        f"{_absolute(os.path.expanduser(path))} does not exist. Check the path, or write "
        "hf://org/name for a model on the hub."
    )


def _remote_path(path: str) -> str:
    path = "/".join(part for part in path.split("/") if part not in ("", "."))
    if path and not is_safe_path(path):
        raise UsageError("A remote path cannot hold `..` or a backslash. Write the path in full.")
    return path


def _hub(text: str) -> Source:
    _require_text(text)
    text, variant = split_variant(re.sub(r"\?\w+=.*", "", text).lstrip("/"))
    parts = text.split("/")
    _refuse_other_repos(parts)
    if parts[0] == "models" and len(parts) > 2 and "@" not in parts[1]:
        parts = parts[1:]
    count = 1 if re.search("[@:]", parts[0]) else 3 if parts[0] == "kernels" else 2
    name, at, revision = "/".join(parts[:count]).rstrip("/").partition("@")
    rest = parts[count:]
    if not at and len(rest) > 1 and rest[0] in ("tree", "blob", "resolve"):
        return _hub_page([*name.split("/"), *rest], variant)
    if REF.match("/".join([revision, *rest[:2]])):
        revision, rest = "/".join([revision, *rest[:2]]), rest[2:]
    if at:
        revision, before_path = split_variant(revision)
    else:
        name, before_path = split_variant(name)
    return _hub_source(name, unquote(revision), "/".join(rest), variant or before_path)


def _hub_page(parts: list[str], variant: str) -> Source:
    """The source for the path of a page on the hub, already split and decoded."""
    _refuse_other_repos(parts)
    count = 1 if _is_view(parts[1:]) and not _is_view(parts[2:]) else 2
    name, rest = "/".join(parts[:count]), parts[count:]
    if not _is_view(rest):
        if "@" in name:
            source = _hub("/".join(parts))
            return replace(source, variant=variant or source.variant)
        is_tab = bool(rest) and rest[0] in ("discussions", "commits", "settings", "tree")
        return _hub_source(name, "", "" if is_tab else "/".join(rest), variant)
    end = 4 if REF.fullmatch("/".join(rest[1:4])) else 2
    return _hub_source(name, "/".join(rest[1:end]), "/".join(rest[end:]), variant)


def _is_view(parts: list[str]) -> bool:
    return len(parts) > 1 and parts[0] in _HUB_VIEWS


def _refuse_other_repos(parts: list[str]) -> None:
    if len(parts) > 1 and parts[0] in ("datasets", "spaces", "collections", "buckets"):
        raise UsageError(f"Preheat reads the hub's models, not its {parts[0]}. {_HUB_FORM}")


def _hub_source(name: str, revision: str, path: str, variant: str) -> Source:
    if not _REPO.fullmatch(name.removeprefix("kernels/")) or ".." in name:
        shown = repr(name) if re.fullmatch(r"[^:@=%]{1,200}", name) else "The source"
        raise UsageError(f"{shown} is neither a local path nor a repo's name. {_FORMS}")
    if revision and (not is_safe_path(revision) or re.search(r"[\s:~^?*]|\.\.", revision)):
        raise UsageError(f"The revision of {name} is not a branch, tag or commit. {_HUB_FORM}")
    if COMMIT.fullmatch(revision.lower()):
        revision = revision.lower()
    return Source("hf", f"hf://{name}", _remote_path(path), revision, variant)


def _bucket(scheme: Scheme, text: str) -> Source:
    _require_text(text)
    text, revision, variant = split_marks(text)
    bucket, _, key = text.partition("/")
    if ":" in bucket or re.search(r"\?.*=", text) or ("@" in bucket and scheme != "az"):
        raise UsageError(
            f"Write {scheme}://bucket/prefix, with no credential or query. Credentials come from "
            "the cloud's own settings, such as AWS_ACCESS_KEY_ID."
        )
    bucket = re.sub(r"\.(dfs|blob)\.core\.windows\.net$", "", bucket)
    if not re.fullmatch(r"[\w$][\w.-]*(@[a-z0-9]+)?", bucket, re.ASCII):
        raise UsageError(f"The source names no valid bucket. Write {scheme}://bucket/prefix.")
    folder, path = split_folder(_remote_path(key), is_file=looks_like_file(scheme, key))
    return Source(scheme, f"{scheme}://{bucket}/{folder}".rstrip("/"), path, revision, variant)


def _web(scheme: str, text: str) -> Source:
    _require_text(text)
    text, revision = split_pin(text)
    place = place_of(f"{scheme}://{text}")
    if place is None:
        raise UsageError(
            "The URL has no valid host and port. Write https://host/model.safetensors, and "
            "percent-encode any password in it."
        )
    url = urlsplit(f"{scheme}://{text}")
    typed, early_revision, variant = split_marks(url.path)
    revision = revision or early_revision
    typed = re.sub(r"(?i)%7Blayer_id%7D", TEMPLATE, typed)
    _remote_path(unquote(typed))
    if (page := _page_on_hub(place.host, place.root + typed)) is not None:
        return _hub_page(page, variant)
    if may_misread_password(f"{scheme}://{text}"):
        raise UsageError(
            "The URL's password cannot be told from its host and port. In a password, write / as "
            "%2F, ? as %3F and # as %23. After the host, write @ as %40."
        )
    folder, typed = split_folder(typed.strip("/"), is_file=looks_like_file("http", typed))
    base = f"{place.root}/{quote(folder, safe=URL_SAFE, errors='surrogateescape')}".rstrip("/")
    # Some stores (Firebase) put a whole key in one part, where an encoded slash is no folder.
    path = _remote_path(unquote(re.sub("%2[Ff]", "%252F", typed), errors="surrogateescape"))
    source = Source("http", base, path, revision, variant, typed_path=typed)
    return _with_query(replace(source, userinfo=url.netloc.rpartition("@")[0]), url.query)


def _page_on_hub(host: str, url: str) -> list[str] | None:
    """The parts of the path, if the URL is a repo's page on the hub or under HF_ENDPOINT."""
    root = "/".join(url.split("/")[:3]) if host in _HUB_HOSTS else hub_settings.endpoint_root()
    if not root or not f"{url}/".startswith(f"{root}/"):
        return None
    parts = [unquote(part) for part in url[len(root) :].split("/") if part]
    if host in _HUB_HOSTS:
        return parts
    # A mirror's host may serve plain files too.
    is_repo = len(parts) == 2 and not looks_like_file("hf", parts[1])
    return parts if is_repo or any(_is_view(parts[skip:]) for skip in (1, 2, 3)) else None


def _with_query(source: Source, query: str) -> Source:
    if re.fullmatch(r"~[0-9a-f]{8}", query):
        return replace(source, query_hash=query[1:])
    pairs = [pair for pair in query.split("&") if pair]
    names = [unquote(pair.partition("=")[0]).lower() for pair in pairs]
    kept = [pair for pair, name in zip(pairs, names, strict=True) if not is_credential(name, names)]
    kept.sort(key=lambda pair: pair.partition("=")[0])
    return replace(source, query=query, query_hash=file_key(*kept)[:8] if kept else "")
