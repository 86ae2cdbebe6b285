"""safetensors: an 8-byte length, a JSON header of that length, then the tensors end to end."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from preheat._errors import FormatError
from preheat._formats import rules
from preheat._formats.jsonfile import parse_json
from preheat._formats.rules import BITS, damaged, quote
from preheat._formats.sniff import SNIFF_SIZE, not_weights, read_start
from preheat._manifest import DECODE_ERRORS, MAX_HEADER_SIZE, Header, TensorInfo

_METADATA = "__metadata__"
_MAX_METADATA_SIZE = 16_000_000  # many small values take 25 times their text in memory
_ENTRY_SIZE = 500  # what a tensor may take of the header before it counts as metadata


class _Offsets(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A tensor's `data_offsets`."""

    start: rules.Count
    end: rules.Count


class _Entry(msgspec.Struct, gc=False):
    """A tensor in a header."""

    # Every field is optional, so that one typed pass can step over the metadata too.
    dtype: str | None = None
    shape: tuple[rules.Count, ...] | None = None
    data_offsets: _Offsets | None = None


class _Top(msgspec.Struct):
    """A header's `__metadata__`, still unparsed."""

    metadata: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"null"), name=_METADATA)


_ENTRIES = msgspec.json.Decoder(dict[str, _Entry])
_RAW_ENTRIES = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRY = msgspec.json.Decoder(_Entry)
_TOP = msgspec.json.Decoder(_Top)


def parse_header(path: str, size: int, need: Callable[[int], bytes]) -> Header:
    head = read_start(path, need, min(size, SNIFF_SIZE))
    start = _data_start(path, size, head)
    if len(head) < start:
        head = read_start(path, need, start)
    text = bytes(head[8:start])

    listed = text.count(b'"data_offsets"')
    rules.check_tensor_count(path, listed)
    _check_rest(path, len(text.rstrip()) - listed * _ENTRY_SIZE)
    entries, metadata = _decode(path, text)
    rules.check_tensor_count(path, len(entries))
    if listed != len(entries):
        parse_json(path, text, unique=True)  # msgspec keeps only the last of a name

    tensors = []
    checked: dict[tuple[str, tuple[int, ...]], int] = {}  # a model has few distinct shapes
    for name, entry in entries.items():
        dtype, shape, span = entry.dtype, entry.shape, entry.data_offsets
        if dtype is None or shape is None or span is None:
            raise damaged(path, f"tensor {quote(name)} lacks its dtype, shape or data_offsets")
        length = span.end - span.start
        if checked.get((dtype, shape)) != length:
            rules.check_size(path, name, dtype, shape, length)
            checked[dtype, shape] = length
        tensors.append(TensorInfo(name, dtype, shape, start + span.start, length))

    end = rules.put_in_order(path, tensors, start, gaps=False)
    if end > size:
        raise rules.truncated(path, size, end)
    if end < size:
        # Bytes put in anywhere, by a text-mode copy or a bad resume, shift the weights after them.
        raise damaged(path, f"it has {size:,} bytes, and its tensors end at {end:,}")
    return Header(start, tensors, metadata)


def _data_start(path: str, size: int, head: bytes) -> int:
    length = int.from_bytes(head[:8], "little")
    opening = bytes(head[8:SNIFF_SIZE]).lstrip()[:1]
    # A length can spell any signature, so only a file that fails here is taken for something else.
    if size < 8 or length > MAX_HEADER_SIZE or opening not in (b"{", b""):
        only_too_long = opening == b"{" and length < 1 << 32
        if not only_too_long and (error := not_weights(path, head, size, "safetensors weights")):
            raise error
        if size < 8:
            raise rules.truncated(path, size, 8, at_least=True)
        if opening not in (b"{", b""):
            raise FormatError(
                f"{path} does not start with a safetensors header. "
                "It is damaged, or in another format: download or convert it again."
            )
        rules.check_header_size(path, length)
    if 8 + length > size:
        raise rules.truncated(path, size, 8 + length, at_least=True)
    return 8 + length


def _check_rest(path: str, size: int) -> None:
    if size > _MAX_METADATA_SIZE:
        raise rules.past_limit(path, f"{size:,} bytes of metadata", _MAX_METADATA_SIZE)


def _decode(path: str, text: bytes) -> tuple[dict[str, _Entry], dict[str, Any] | None]:
    try:
        try:
            entries = _ENTRIES.decode(text)
        except msgspec.ValidationError:
            entries = _decode_one_by_one(path, text)
        if entries.pop(_METADATA, None) is None:
            return entries, None
        metadata = _TOP.decode(text).metadata
        _check_rest(path, len(metadata))
        return entries, msgspec.json.decode(metadata, type=dict[str, Any] | None)
    except DECODE_ERRORS as error:
        raise damaged(path, f"its header cannot be read ({str(error)[:200]})") from None


def _decode_one_by_one(path: str, text: bytes) -> dict[str, _Entry]:
    """The slow way, which names a bad tensor, and lets metadata have a key such as `shape`."""
    entries = {}
    for name, raw in _RAW_ENTRIES.decode(text).items():
        try:
            entries[name] = _Entry() if name == _METADATA else _ENTRY.decode(raw)
        except msgspec.ValidationError as error:
            raise damaged(path, f"tensor {quote(name)} is described wrongly ({error})") from None
    return entries


def safetensors_header(tensors: Sequence[TensorInfo], metadata: dict[str, str] | None) -> bytes:
    """All that precedes the data of a file that holds `tensors` end to end, in this order."""
    entries: dict[str, Any] = {} if metadata is None else {_METADATA: metadata}
    end = 0
    for tensor in tensors:
        if tensor.raw or tensor.dtype not in BITS:
            raise FormatError(
                f"Tensor {quote(tensor.name)} has the type {tensor.dtype}, which safetensors "
                "cannot hold. Leave it out of the selection, or export the original files."
            )
        if tensor.name in entries or tensor.name == _METADATA:
            raise FormatError(
                f"The name {quote(tensor.name)} is already taken in this safetensors file. "
                "Leave that tensor out of the selection."
            )
        entries[tensor.name] = _Entry(tensor.dtype, tensor.shape, _Offsets(end, end + tensor.size))
        end += tensor.size
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)  # so that the data starts aligned for every dtype
    return len(text).to_bytes(8, "little") + text
