"""JSON files, with any damage named by its line."""

import json
import re
from typing import Any, TypeVar

import msgspec

from preheat._errors import FormatError
from preheat._formats.rules import past_limit, quote
from preheat._formats.sniff import SNIFF_SIZE, impostor
from preheat._manifest import DECODE_ERRORS, MAX_HEADER_SIZE

T = TypeVar("T")

# A value takes up to 100 bytes of memory, however short its text. No large real file is so dense.
_FREE_VALUES, _VALUE_SIZE = 1_000_000, 10
_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})(?= |$)", re.MULTILINE)
_UNFINISHED_VALUE = re.compile(r"[-+.\w\\]{0,8}")


def parse_json(path: str, data: bytes, *, unique: bool = False) -> Any:
    """The value in a JSON file. With `unique`, no object may give one key two values."""
    if len(data) > MAX_HEADER_SIZE:
        raise past_limit(path, f"{len(data):,} bytes of JSON", MAX_HEADER_SIZE)
    most = _FREE_VALUES + len(data) // _VALUE_SIZE
    if len(data) > most and (count := sum(map(data.count, b",[{"))) > most:
        raise past_limit(path, f"{count:,} values in {len(data):,} bytes", most)

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        for key, value in pairs if len(found) < len(pairs) else ():
            if found[key] != value:
                raise FormatError(
                    f"{path} lists {quote(key)} twice, with different values. "
                    "A merge probably kept both sides: remove one, or download the file again."
                )
        return found

    try:
        value = json.loads(data, object_pairs_hook=build if unique else None)
        msgspec.json.encode(value)  # refuses half a surrogate pair, which no name may hold
    except json.JSONDecodeError as error:
        text = error.doc.replace("\r\n", " \n").replace("\r", "\n").rstrip()
        head = text[:SNIFF_SIZE].encode(errors="replace")
        raise (
            impostor(path, data, len(data), "JSON")
            or impostor(path, head, len(text) and len(data), "JSON")
            or _damage(path, text, error)
        ) from None
    except UnicodeDecodeError as error:
        raise impostor(path, data, len(data), "JSON") or FormatError(
            f"{path} is not {error.encoding.upper()} text at byte {error.start:,}. "
            "Save it as UTF-8, or download it again."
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
