"""YAML as a tree of text. No value is ever converted, so `8:16`, `no` and `1.10` stay as typed."""

import contextlib
import difflib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from preheat._errors import FormatError, UsageError
from preheat._units import shown

T = TypeVar("T")

_TAB_WIDTHS = (2, 4, 8)
_MAX_MERGES = 16  # for one mapping; more is a loop
_MISTAKES = (
    (r"^(<{7}|={7}|>{7})( |$)", "a merge conflict marker. Finish the merge"),
    (r"^\s*```", "a Markdown code fence. Remove it"),
    (r"^\s*//", "a comment with //. Comments start with #"),
    (r"^\s*[\u2013\u2014\u2022] ", "a dash or bullet from a word processor. Write a plain -"),
    (r"^[\s-]*\w+:\s+\*|^[\s-]*\w+:\s+[0-9]+:\s*(#|$)", "this value needs quotes around it"),
    (r"^[\s-]*\w+:(?!//)\S", "a key needs a space after its colon"),
    (r"^[\s-]*\w+\s*=", "write `key: value`, not `key = value`"),
)


class LineError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def parse(name: str, text: str, build: Callable[[Node], T]) -> T:
    """`build` of the document. A `LineError` from it is reported with the file's name."""
    errors = []
    # YAML forbids indenting with tabs. At a wrong width, keys land where they are not allowed.
    for width in _TAB_WIDTHS if "\t" in text else _TAB_WIDTHS[:1]:
        try:
            return build(_compose(text.expandtabs(width) + "\n"))
        except LineError as error:
            errors.append(error)
    furthest = max(errors, key=lambda error: error.line)
    raise FormatError(f"{name}, line {furthest.line}: {furthest.cause}")


def _compose(text: str) -> Node:
    reader = YAML(typ="base", pure=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            documents = [node for node in reader.compose_all(text) if not is_blank(node)]
    except MarkedYAMLError as error:
        raise _syntax(text, error) from None
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise LineError(line, "it holds a control character. Remove it.") from None
    except (RecursionError, ValueError, AssertionError, OverflowError):
        raise LineError(1, "this is not YAML that can be read, or it nests too deeply.") from None
    if not documents:
        raise LineError(1, "the file holds only comments.")
    if len(documents) > 1:
        raise LineError(line_of(documents[1]), "a second document starts here. Keep one.")
    document: Node = documents[0]
    return document


def _syntax(text: str, error: MarkedYAMLError) -> LineError:
    """It quotes no line, since a source may hold a signature."""
    lines = text.split("\n")
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark is not None]
    for number, line in enumerate(lines[: max(marks, default=0) + 1], 1):
        for pattern, cause in _MISTAKES:
            if re.search(pattern, line):
                return LineError(number, f"{cause}.")
    is_unclosed = re.search("end of stream|stream end|could not find", str(error.problem))
    number = min(marks, default=0) if is_unclosed else next(iter(marks), 0)
    return LineError(
        min(number + 1, len(lines) - 1),
        f"not valid YAML ({str(error.problem)[:100]}). Check the indentation, quotes and brackets.",
    )


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


@contextlib.contextmanager
def at(node: Node) -> Iterator[None]:
    """Gives a value's error its line."""
    try:
        yield
    except UsageError as error:
        raise LineError(line_of(node), str(error)) from None


def is_blank(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.value.strip().lower() in ("", "~", "null")


def text_of(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode):
        raise LineError(line_of(node), f"{what} takes one value, not a list or more keys.")
    return str(node.value).strip()


def items_of(node: Node) -> list[Node]:
    """A list's members. Anything else is a list of one."""
    return list(node.value) if isinstance(node, SequenceNode) else [node]


def keys_of(node: Node, known: Sequence[str], what: str) -> dict[str, Node]:
    """A mapping's values that are not blank. A key's case and word breaks do not matter."""
    spellings = {key.replace("_", ""): key for key in known}
    found: dict[str, Node] = {}
    mappings = [node]
    for count, mapping in enumerate(mappings):
        if not isinstance(mapping, MappingNode) or count > _MAX_MERGES:
            raise LineError(line_of(mapping), f"{what} needs keys: {', '.join(known)}.")
        own: dict[str, Node] = {}
        for key_node, value in mapping.value:
            typed = text_of(key_node, "a key")
            if typed == "<<":
                mappings.extend(items_of(value))
                continue
            key = spellings.get(re.sub("[-_ \u2018\u2019\u201c\u201d]", "", typed.lower()))
            if key is None:
                raise LineError(line_of(key_node), _unknown(typed, known, what))
            if key in own:
                raise LineError(line_of(key_node), f"`{key}` is given twice. Is a `-` missing?")
            if value.value == "" and not value.style:
                raise LineError(line_of(key_node), f"`{key}` has no value. Give one, or remove it.")
            own[key] = value
        found = own | found
    return {key: value for key, value in found.items() if not is_blank(value)}


def _unknown(typed: str, known: Sequence[str], what: str) -> str:
    near = difflib.get_close_matches(typed.lower()[:100], known, 1)
    guess = f" Did you mean `{near[0]}`?" if near else ""
    key = shown(typed) if re.fullmatch(r"[\w .%-]*", typed) else "here"
    return f"unknown key {key}.{guess} The keys of {what} are: {', '.join(known)}."
