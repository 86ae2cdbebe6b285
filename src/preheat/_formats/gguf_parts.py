"""The parts of a split GGUF as one file, for programs that open no other kind."""

import struct
from collections.abc import Mapping

import msgspec

from preheat._formats import families
from preheat._formats.gguf import ParsedGguf
from preheat._formats.rules import past_limit, quote

_MAX_ALIGNMENT = 1 << 16  # padding is held in memory


class FileRun(msgspec.Struct, frozen=True, array_like=True):
    """Some of a file's bytes."""

    path: str
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start


def join_parts(parts: Mapping[str, ParsedGguf]) -> list[bytes | FileRun]:
    """The bytes of the whole, from its parts in order, by path. Only its table is new."""
    first_path, first = next(iter(parts.items()))
    if first.alignment > _MAX_ALIGNMENT:
        raise past_limit(first_path, f"an alignment of {first.alignment:,}", _MAX_ALIGNMENT)
    rows, data, homes, size = [], list[bytes | FileRun](), dict[str, str](), 0
    for path, part in parts.items():
        tensors = {tensor.name: tensor for tensor in part.header.tensors}
        at = part.table.start
        while at < part.table.stop:
            # A row has a name, a count of axes, their lengths, a type and an offset.
            name_end = at + 8 + struct.unpack_from("<Q", part.head, at)[0]
            type_end = name_end + 8 + 8 * struct.unpack_from("<I", part.head, name_end)[0]
            tensor = tensors[str(part.head[at + 8 : name_end], "utf-8")]
            if (twin := homes.setdefault(tensor.name, path)) != path:
                raise families.left_over(twin, path, f"the tensor {quote(tensor.name)}")
            rows += [part.head[at:type_end], struct.pack("<Q", size)]
            _extend(data, FileRun(path, tensor.offset, tensor.offset + tensor.size))
            _extend(data, bytes(padding := -tensor.size % first.alignment))
            at, size = type_end + 8, size + tensor.size + padding
    pairs = [pair for key, pair in first.pairs.items() if not key.startswith("split.")]
    head: list[bytes | FileRun] = [
        bytes(first.head[:8]) + struct.pack("<QQ", len(homes), len(pairs))
    ]
    for pair in pairs:
        _extend(head, FileRun(first_path, pair.start, pair.stop))
    _extend(head, b"".join(rows))
    _extend(head, bytes(-sum(map(len, head)) % first.alignment))
    return head + data


def _extend(runs: list[bytes | FileRun], run: bytes | FileRun) -> None:
    last = runs[-1] if runs else None
    if (
        isinstance(run, FileRun)
        and isinstance(last, FileRun)
        and (last.path, last.end) == (run.path, run.start)
    ):
        runs[-1] = FileRun(run.path, last.start, run.end)
    elif run:
        runs.append(run)
