"""What an index says: which file holds each tensor."""

import msgspec

from preheat._errors import FormatError
from preheat._formats.rules import damaged, past_limit, quote
from preheat._manifest import MAX_FILES, Header, is_safe_path


class Index(msgspec.Struct, frozen=True):
    """A parsed index. Its paths are safe, and relative to its folder."""

    weight_map: dict[str, str]
    """The file that holds each tensor."""
    headers: dict[str, Header] = {}
    """By file, for shards that have no header of their own (MLC's)."""
    sizes: dict[str, int] = {}
    checksums: dict[str, str] = {}
    """By file, as `md5:HEX`, where the index gives one."""


def check_file_count(path: str, count: int) -> None:
    if not count:
        raise damaged(path, "it lists no shards")
    if count > MAX_FILES:
        raise past_limit(path, f"{count:,} files", MAX_FILES)


def shard_path(path: str, shard: str) -> str:
    """`shard`, as the index at `path` names it, in its plain form."""
    plain = shard.removeprefix("./")
    if not is_safe_path(plain):
        raise FormatError(
            f"{path} names the file {quote(shard)}, which is not a path inside the model's folder. "
            "Shards must lie beside or below their index, with / between folders."
        )
    return plain
