"""The models that a source ending in `*` stands for."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from urllib.parse import quote

import msgspec

from preheat._cache import CacheCore
from preheat._errors import NotFoundError, OriginError, UsageError
from preheat._formats import families, names
from preheat._manifest import DECODE_ERRORS, MAX_HEADER_SIZE
from preheat._origins import Source, hub_settings, parse_source
from preheat._origins.hub_client import HubClient
from preheat._transfer import CallContext, retrying

MAX_MATCHES = 1000
_OWNER = re.compile(r"(?:hf://)?(\w[\w.-]*)", re.IGNORECASE)
_MOST_PAGES = 50  # of a thousand repos each: more than any owner has
_MODEL_MARKS = (*names.CONFIG_NAMES, "model_index.json")


class _Repo(msgspec.Struct):
    """A row of the hub's list of models."""

    id: str


def is_wildcard(text: str) -> bool:
    return "*" in text.partition("?")[0]


def expand(core: CacheCore, text: str, call: CallContext) -> list[Source]:
    """The sources that `text` names, in order of name. Without a wildcard, that is itself."""
    if not is_wildcard(text):
        return [parse_source(text)]
    above, slash, last = text.strip().rstrip("/").rpartition("/")
    if "*" in above or above.endswith(":/"):
        raise UsageError("A wildcard can stand only in a source's last part: s3://bucket/llama-*.")
    pattern = re.compile(fnmatch.translate(last))
    owner = _OWNER.fullmatch(above)
    if owner and (above != owner[1] or not os.path.isdir(above)):
        found = _repos(core, owner[1], re.compile(pattern.pattern, re.IGNORECASE), call)
    else:
        found = _inside(core, parse_source(above + "/" if slash else "./"), pattern, call)
    if not found:
        raise NotFoundError("No model matches the wildcard. Check the path and the letter case.")
    if len(found) > MAX_MATCHES:
        raise UsageError(f"The wildcard matches over {MAX_MATCHES:,} models. Make it narrower.")
    return found


def _check_online(core: CacheCore, source: Source) -> None:
    if core.is_offline(source):
        raise OriginError("A wildcard cannot be listed offline. Name each model.")


def _inside(
    core: CacheCore, folder: Source, pattern: re.Pattern[str], call: CallContext
) -> list[Source]:
    _check_online(core, folder)
    origin = core.origin(folder)
    files = retrying(lambda timeout: origin.list("", recursive=True, timeout=timeout), call)
    if files is None:
        raise UsageError("A web server's folder cannot be listed for a wildcard. Name each model.")
    prefix = names.join(folder.path, "")
    inside = (file.path.removeprefix(prefix) for file in files if file.path.startswith(prefix))
    return [folder.within(prefix + path) for path in sorted(set(_models(list(inside), pattern)))]


def _models(paths: list[str], pattern: re.Pattern[str]) -> Iterator[str]:
    """Matching weights files, a set of shards as one, and the models in matching folders."""
    for family in families.group(path for path in paths if "/" not in path):
        members: Iterable[str] = filter(None, (family.index, *family.files))
        if any(map(pattern.fullmatch, members)):
            yield family.first
    weights = [path for path in paths if names.is_weights(path)]
    homes = {names.folder_of(path) for path in paths if names.name_of(path) in _MODEL_MARKS}
    homes.update(map(names.folder_of, weights))
    for path in weights:
        if "/" in path and pattern.fullmatch(path.partition("/")[0]) and not path.startswith("."):
            yield next(f for f in map(str, PurePosixPath(path).parents[-2::-1]) if f in homes)


def _repos(
    core: CacheCore, owner: str, pattern: re.Pattern[str], call: CallContext
) -> list[Source]:
    _check_online(core, Source("hf", f"hf://{owner}"))
    endpoint = hub_settings.endpoint_root()
    client = HubClient(endpoint, core.settings.hf_token)
    url, what = f"{endpoint}/api/models?author={quote(owner)}&limit=1000", f"the models of {owner}"

    def page(timeout: float) -> tuple[list[_Repo], str]:
        with client.request("GET", url, what=what, timeout=timeout) as response:
            if response.status != 200:
                raise response.failure()
            try:
                rows = msgspec.json.decode(response.read(MAX_HEADER_SIZE), type=list[_Repo])
            except DECODE_ERRORS:
                raise OriginError(f"{response.host} does not list {what}. Name each.") from None
            return rows, client.next_page(url, response)

    repos: set[str] = set()
    for _ in range(_MOST_PAGES):
        rows, url = retrying(page, call)
        for row in rows:
            author, _slash, name = row.id.partition("/")
            if author.lower() == owner.lower() and pattern.fullmatch(name):
                repos.add(row.id)
        if not url or len(repos) > MAX_MATCHES:
            return [parse_source(f"hf://{repo}") for repo in sorted(repos)]
    raise OriginError(f"The list of {what} does not end. Name each model.")
