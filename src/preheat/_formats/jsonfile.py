"""JSON files, however an editor saved them."""

import json
import re
from typing import Any, TypeVar

import msgspec

from preheat._errors import FormatError
from preheat._formats.rules import past_limit
from preheat._formats.sniff import SNIFF_SIZE, impostor
from preheat._manifest import MAX_HEADER_SIZE

T = TypeVar("T")

# msgspec reports bad UTF-8 as a ValueError, and deep nesting as a RecursionError.
DECODE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)

_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})(?= |$)", re.MULTILINE)
_UNFINISHED_VALUE = re.compile(r"[-+.\w\\]{0,8}")


def parse_json(path: str, data: bytes) -> Any:
    """The value in a JSON file of any usual encoding. Damage is named with its line."""
    if len(data) > MAX_HEADER_SIZE:
        raise past_limit(path, f"{len(data):,} bytes of JSON", MAX_HEADER_SIZE)
    try:
        return msgspec.json.decode(data)
    except DECODE_ERRORS:
        pass
    # The standard parser knows lines, and reads the NaN and Infinity that configs hold.
    text = decode_text(data)
    try:
        value = json.loads(text)
        msgspec.json.encode(value)  # refuses half a surrogate pair, which no name may hold
    except json.JSONDecodeError as error:
        raise (
            impostor(path, data, len(data), "JSON")
            or impostor(path, text[:SNIFF_SIZE].encode(), len(text) and len(data), "JSON")
            or _damage(path, text, error)
        ) from None
    except (ValueError, RecursionError, OverflowError):
        raise FormatError(
            f"{path} is damaged: it nests too deeply, or holds an impossible number or character. "
            "Download it again."
        ) from None
    return value


def convert(path: str, value: Any, kind: type[T], what: str) -> T:
    """`value` as a `kind`. Whole numbers may be spelt `4.0`, as some tools save them."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (*DECODE_ERRORS, OverflowError) as error:
        raise FormatError(
            f"{path} is not {what}: {str(error)[:200]}. Mend it, or download it again."
        ) from None


def repeated_key(data: bytes, *, same_value: bool) -> str | None:
    """A key that one object of this valid JSON holds twice. Slow: parsers keep only the last.

    A repeat that agrees with the first counts only with `same_value`.
    """
    found: list[str] = []

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen and (same_value or seen[key] != value):
                found.append(key)
            seen[key] = value
        return seen

    try:
        json.loads(decode_text(data), object_pairs_hook=build)
    except (ValueError, RecursionError):
        return None
    return found[0] if found else None


def decode_text(data: bytes) -> str:
    """Text in any usual encoding, with plain line ends and no padding at its end."""
    encoding: str = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        data = data.removeprefix(b"\xef\xbb\xbf")
        for encoding in ("utf-8", "cp1252", "latin-1"):  # the last takes any bytes
            try:
                text = data.decode(encoding)
                break
            except UnicodeDecodeError:
                continue
    else:
        text = data.decode(encoding, "replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").rstrip("\0\x1a \t\n")


def _damage(path: str, text: str, error: json.JSONDecodeError) -> FormatError:
    position, advice = error.pos, "Mend that line, or download the file again."
    before, after = text[:position].rstrip(), text[position:]
    if marker := _MERGE_MARKER.search(text):
        position, cause = marker.start(), f"a merge conflict marker ({marker[1]})"
        advice = "Finish the merge, or download the file again."
    elif after[:1] in ("}", "]") and before.endswith(","):
        position, cause = len(before) - 1, "a trailing comma"
    elif "trailing comma" in error.msg:
        cause = "a trailing comma"
    elif error.msg == "Extra data":
        cause = "more text follows the end of the JSON"
    elif error.msg.startswith("Unterminated") or (before and _UNFINISHED_VALUE.fullmatch(after)):
        position, cause = len(text), "it is cut short"
        advice = "Download or copy it again."
    elif after.startswith(("//", "/*", "#")):
        cause = "a comment, which JSON does not allow"
    elif after.startswith("```"):
        cause = "a Markdown code fence"
    else:
        cause = f"not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
    line = text.count("\n", 0, position) + 1
    return FormatError(f"{path} is damaged at line {line}: {cause}. {advice}")
