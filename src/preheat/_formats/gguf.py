"""GGUF, versions 2 and 3: counts, metadata, a table of tensors, padding, then the data."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from preheat._errors import FormatError
from preheat._formats import embedded, rules
from preheat._formats.rules import damaged, quote
from preheat._formats.sniff import SNIFF_SIZE, not_weights, read_start
from preheat._manifest import Header, TensorInfo

# By ggml's type number: the name, the elements in one group, and the bytes that a group takes.
_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}
# Forks of llama.cpp give these numbers to other layouts, and the gguf package misjudges Q8_1.
_DISPUTED = (9, 42, 43)

_COUNTS_END = 24  # the magic, the version, and the counts of tensors and of keys
_DEFAULT_ALIGNMENT = 32
_TOKENS = "tokenizer.ggml.tokens"
_LEAST_PAIR, _LEAST_TENSOR = 13, 24  # bytes, with an empty name and the smallest value

# Metadata types, by number: the struct code of each fixed-size one, and the others.
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_UINT32, _STRING, _ARRAY = 4, 8, 9

_U64 = struct.Struct("<Q")
_MAX_KEPT_ITEMS = 1024  # longer arrays are vocabularies, which no load needs
_MAX_KEPT_IN_ALL = 1 << 20  # a kept item takes up to 40 times its bytes in memory
_MAX_KEYS = 100_000
_MAX_NESTING = 8  # llama.cpp itself reads no array of arrays

# Low guesses of what is still to come, so that with the margin a read is at most 25% too long.
_GUESS_TENSOR = 52
_GUESS_STRING = 10
_GUESS_STRING_MOST = 16  # a vocabulary's first tokens can be far longer than the rest
_MARGIN = 1.2


class ParsedGguf(msgspec.Struct):
    """A GGUF's header, and where its parts lie."""

    header: Header
    alignment: int
    pairs: dict[str, slice]
    """Where each key and its value lie, Preheat's own left out."""
    table: slice
    head: bytes
    """The file's first bytes, to the table's end at least."""


class _Cursor:
    """A cursor over the file's first bytes, which asks for more as it runs out."""

    def __init__(self, path: str, size: int, need: Callable[[int], bytes]) -> None:
        self.path, self.size, self.need = path, size, need
        self.data = read_start(path, need, min(size, SNIFF_SIZE))
        self.position = 0
        self.tensors_left = 0
        self.kept = 0

    def expect(self, end: int) -> None:
        """Refuse a header that cannot reach `end`, before any of it is fetched."""
        rules.check_header_size(self.path, end)
        if end > self.size:
            raise rules.truncated(self.path, self.size, end, at_least=True)

    def reach(self, end: int, ahead: int = 0) -> None:
        self.expect(end)
        if end > len(self.data):
            guess = end + ahead + self.tensors_left * _GUESS_TENSOR
            self.data = read_start(self.path, self.need, min(self.size, int(guess * _MARGIN)))

    def take(self, count: int) -> int:
        """Step over `count` bytes, and return where they start."""
        start = self.position
        self.position += count
        if self.position > len(self.data):
            self.reach(self.position)
        return start

    def unpack(self, codes: str) -> tuple[Any, ...]:
        codes = "<" + codes
        start = self.take(struct.calcsize(codes))
        return struct.unpack_from(codes, self.data, start)

    def text(self, errors: str = "strict") -> str:
        start = self.take(self.unpack("Q")[0])
        try:
            return str(self.data[start : self.position], "utf-8", errors)
        except UnicodeDecodeError:
            raise damaged(self.path, f"the name at byte {start:,} is not UTF-8") from None

    def value(self, key: str, kind: int, depth: int = 0) -> Any:
        """The next value, or None for an array that is too long to keep."""
        if kind == _STRING:
            return self.text("replace")
        if kind != _ARRAY:
            return self.unpack(self._code(key, kind))[0]
        if depth == _MAX_NESTING:
            raise damaged(self.path, f"the arrays of {quote(key)} nest too deeply")
        kind, count = self.unpack("IQ")
        keep = count <= min(_MAX_KEPT_ITEMS, _MAX_KEPT_IN_ALL - self.kept)
        self.kept += count * keep
        if kind not in (_STRING, _ARRAY):
            code = self._code(key, kind)
            if keep:
                return list(self.unpack(f"{count}{code}"))
            self.take(count * struct.calcsize("<" + code))
            return None
        self.expect(self.position + count * 8)
        if keep:
            items = [self.value(key, kind, depth + 1) for _ in range(count)]
            return None if None in items else items
        if kind == _STRING:
            self.skip_strings(count)
        else:
            for _ in range(count):
                self.value(key, kind, depth + 1)
        return None

    def _code(self, key: str, kind: int) -> str:
        if kind not in _CODES:
            raise damaged(self.path, f"the key {quote(key)} has the unknown type {kind}")
        return _CODES[kind]

    def skip_strings(self, count: int) -> None:
        start = position = self.position
        length_at, done = _U64.unpack_from, 0
        while done < count:
            data = self.data
            try:
                for done in range(done, count):  # noqa: B007, B020 (it goes on where it ran out)
                    position += 8 + length_at(data, position)[0]
                done = count
            except (struct.error, OverflowError):
                left = count - done
                self.expect(position + left * 8)
                mean = (position - start) // done if done >= 256 else _GUESS_STRING
                self.reach(position + 8, left * min(mean, _GUESS_STRING_MOST))
        self.take(position - start)


def parse_header(path: str, size: int, need: Callable[[int], bytes]) -> Header:
    return parse(path, size, need).header


def embed_hashes(
    head: bytes, size: int, digests: Mapping[str, Sequence[bytes]], fnv: Mapping[str, str]
) -> bytes:
    """A padded header that carries these hashes, to stand in for the first `Header.size` bytes.

    `head` holds at least the header of a GGUF file of `size` bytes. `digests` has each tensor's
    block digests, and `fnv` any of their FNV-1a 64 hashes. Earlier hashes are replaced.
    """
    # The parser reads ahead, past the header's end. Zeros stand in for bytes that it never uses.
    path = "The GGUF file"
    parsed = parse(path, size, lambda count: bytes(head).ljust(count, b"\0"))
    if parsed.table.stop > len(head):
        raise rules.truncated(path, len(head), parsed.table.stop, at_least=True)
    pairs = [head[pair] for pair in parsed.pairs.values()]
    for key, value in embedded.to_metadata(parsed.header.tensors, digests, fnv).items():
        if isinstance(value, str):
            pairs.append(_string(key) + struct.pack("<I", _STRING) + _string(value))
        else:
            pairs.append(_string(key) + struct.pack("<II", _UINT32, value))
    new = b"".join([head[: _COUNTS_END - 8], _U64.pack(len(pairs)), *pairs, head[parsed.table]])
    padding = -len(new) % parsed.alignment
    rules.check_header_size(path, len(new) + padding)
    return new + bytes(padding)


def token_text(parsed: ParsedGguf, role: str) -> str:
    """The vocabulary's token for a role such as `bos` or `eos`. Empty if it has none."""
    number = (parsed.header.metadata or {}).get(f"tokenizer.ggml.{role}_token_id")
    if (pair := parsed.pairs.get(_TOKENS)) is None or type(number) is not int:
        return ""
    reader = _Cursor("The vocabulary", len(parsed.head), lambda _: parsed.head)
    reader.position = pair.start + len(_string(_TOKENS))
    if reader.unpack("I") != (_ARRAY,):
        return ""
    kind, count = reader.unpack("IQ")
    if kind != _STRING or not 0 <= number < count:
        return ""
    reader.skip_strings(number)
    return reader.text("replace")


def _string(text: str) -> bytes:
    data = text.encode()
    return _U64.pack(len(data)) + data


def parse(path: str, size: int, need: Callable[[int], bytes]) -> ParsedGguf:
    reader = _Cursor(path, size, need)
    tensor_count, pair_count = _read_counts(reader)

    metadata: dict[str, Any] = {}
    hashes: dict[str, Any] = {}
    pairs = {}
    for _ in range(pair_count):
        start = reader.position
        key = reader.text()
        if key in metadata or key in hashes:
            raise rules.listed_twice(path, key)
        value = reader.value(key, reader.unpack("I")[0])
        if key.startswith(embedded.PREFIX):
            hashes[key] = value
        else:
            metadata[key] = value
            pairs[key] = slice(start, reader.position)
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise damaged(path, "its general.alignment is not a power of two")

    table_start = reader.position
    rows = _read_table(reader, tensor_count)
    data_start = reader.position + -reader.position % alignment
    rules.check_header_size(path, data_start)
    tensors = _place(path, size, rows, data_start, alignment)
    kept = {key: value for key, value in metadata.items() if value is not None}
    header = embedded.attach(Header(min(data_start, size), tensors, kept), size, hashes)
    return ParsedGguf(header, alignment, pairs, slice(table_start, reader.position), reader.data)


def _read_counts(reader: _Cursor) -> tuple[int, int]:
    path, head = reader.path, reader.data
    if not head or not b"GGUF".startswith(head[:4]):
        raise not_weights(path, head, reader.size, "GGUF weights") or FormatError(
            f"{path} does not start as a GGUF file does. "
            "It is damaged, or in another format: download or convert it again."
        )
    _, version = reader.unpack("4sI")
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise FormatError(
            f"{path} is a big-endian GGUF file, which Preheat does not read. "
            "Convert it with `gguf-convert-endian FILE little`."
        )
    if version not in (2, 3):
        raise FormatError(
            f"{path} is GGUF version {version}, and Preheat reads versions 2 and 3. "
            "Convert the model again, or look for a newer Preheat."
        )
    tensor_count, pair_count = reader.unpack("QQ")
    rules.check_tensor_count(path, tensor_count)
    reader.expect(_COUNTS_END + pair_count * _LEAST_PAIR + tensor_count * _LEAST_TENSOR)
    if pair_count > _MAX_KEYS:
        raise rules.past_limit(path, f"{pair_count:,} metadata keys", _MAX_KEYS)
    reader.tensors_left = tensor_count
    return tensor_count, pair_count


def _read_table(reader: _Cursor, count: int) -> dict[str, tuple[tuple[int, ...], int, int]]:
    """Each tensor's shape, type number and offset from the start of the data."""
    rows = {}
    for _ in range(count):
        reader.tensors_left -= 1
        name = reader.text()
        if name in rows:
            raise rules.listed_twice(reader.path, name)
        (axes,) = reader.unpack("I")
        rules.check_axes(reader.path, name, axes)
        fields = reader.unpack(f"{axes}QIQ")
        rows[name] = fields[:axes][::-1], fields[-2], fields[-1]
    return rows


def _place(
    path: str,
    size: int,
    rows: dict[str, tuple[tuple[int, ...], int, int]],
    data_start: int,
    alignment: int,
) -> list[TensorInfo]:
    starts = sorted({data_start + offset for _, _, offset in rows.values()})
    next_start = dict(zip(starts, [*starts[1:], size], strict=False))
    types = dict(_TYPES)
    for shape, kind, offset in rows.values():
        if kind in _DISPUTED and kind in types and (count := math.prod(shape)):
            _, group, group_size = types[kind]
            spare = next_start[data_start + offset] - data_start - offset
            if not 0 <= spare - count // group * group_size < alignment:
                del types[kind]
    tensors = []
    for name, (shape, kind, offset) in rows.items():
        if offset % alignment:
            raise damaged(path, f"tensor {quote(name)} is not aligned to {alignment} bytes")
        offset += data_start
        count = rules.count_elements(path, name, shape)
        if kind not in types:
            # Its size is not known, so it takes all up to the next tensor. That may include
            # padding, so it is not `raw`: no load hands these bytes out as rows.
            length = max(next_start[offset] - offset, 1) if count else 0
            tensors.append(TensorInfo(name, f"GGML_TYPE_{kind}", shape, offset, length))
            continue
        dtype, group, group_size = types[kind]
        if (shape[-1] if shape else 1) % group:
            raise damaged(
                path,
                f"tensor {quote(name)} has the shape {list(shape)}, "
                f"but a row of {dtype} is a multiple of {group}",
            )
        length = count // group * group_size
        tensors.append(TensorInfo(name, dtype, shape, offset, length, raw=group > 1))
    end = rules.put_in_order(path, tensors, data_start, gaps=True)
    if tensors and end > size:
        raise rules.truncated(path, size, end)
    return tensors
