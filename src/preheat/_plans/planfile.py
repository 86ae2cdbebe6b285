"""Plans as people write them. Every value is read as text, so `8:16` stays a range."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode

from preheat._errors import FormatError, UsageError, warn
from preheat._origins.source import TEMPLATE, split_variant
from preheat._plans.plan import Plan, PlannedModel
from preheat._plans.textfile import read_text
from preheat._selection import Selection
from preheat._units import parse_part, shown

MAX_PLAN_SIZE = 1_000_000
_MAX_VALUES = 200_000  # aliases can multiply a small file's
_TAB_WIDTHS = (2, 4, 8)
_TRUE, _FALSE = ("true", "yes", "on", "y", "1"), ("false", "no", "off", "n", "0")
_ROUNDING = 0.02  # three shares of 0.34 are meant as thirds
_FORM = (
    "A plan has max_size and models. A model has source, share, layers, stage, names, stack "
    "and whole."
)


class _WrittenModel(msgspec.Struct, forbid_unknown_fields=True):
    """One of a plan file's models, as text."""

    source: str
    share: str | None = None
    layers: str | list[str] | None = None
    stage: str | list[str] | None = None
    names: str | list[str] | None = None
    stack: str | None = None
    whole: str | None = None


class _WrittenPlan(msgspec.Struct, forbid_unknown_fields=True):
    """A plan file, as text."""

    max_size: str | None = None
    models: list[_WrittenModel | str | None] | _WrittenModel | str | None = None


class _LineError(Exception):
    """A mistake's line, and its cause."""


def read_plan(path: str | os.PathLike[str]) -> Plan:
    name = os.fspath(path)
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(name)))
    text, mistakes = read_text(path, "plan", MAX_PLAN_SIZE, errors="replace"), []
    # YAML forbids indenting with tabs. At a wrong width, keys land where they are not allowed.
    for width in _TAB_WIDTHS if "\t" in text else _TAB_WIDTHS[:1]:
        try:
            plan = _PlanReader(folder).read(text.expandtabs(width))
        except _LineError as error:
            mistakes.append(error.args)
            continue
        if (total := sum(planned.share or 0 for planned in plan.models)) > 1 + _ROUNDING + 1e-9:
            warn(f"The shares in {name} add up to {total:.0%}. They still give the order.")
        return plan
    raise FormatError("{}, line {}: {}".format(name, *max(mistakes)))


class _PlanReader:
    """Reads one text. No message quotes a line, since a source may hold a signature."""

    def __init__(self, folder: str) -> None:
        self._folder, self._values = folder, 0
        self._lines: dict[str, int] = {}  # by path, as msgspec writes it: `$.models[0].share`

    def read(self, text: str) -> Plan:
        try:
            written = msgspec.convert(self._document(text), _WrittenPlan)
        except msgspec.ValidationError as error:
            cause, _, path = str(error).partition(" - at ")
            path = path.strip("`") or "$"
            cause = re.sub("^Object (contains )?", "", cause).replace(" field ", " key ")
            key = re.search(r"unknown key `(\w+)", cause)
            line = self._lines.get(f"{path}.{key[1]}" if key else path, 1)
            raise _LineError(line, f"{cause[:100]}. {_FORM}") from None
        if isinstance(written.models, list):
            models = {f"$.models[{index}]": it for index, it in enumerate(written.models)}
        else:
            models = {"$.models": written.models}
        plan = Plan(tuple(self._model(model, path) for path, model in models.items() if model))
        with self._at("$.max_size"):
            return plan if written.max_size is None else plan.sized(written.max_size)

    def _document(self, text: str) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                roots = [it for it in YAML(typ="base", pure=True).compose_all(text) if it.value]
            if not roots:
                raise _LineError(1, "the file holds only comments.")
            if len(roots) > 1:
                raise _LineError(_line(roots[1]), "a second document starts here. Keep one.")
            if isinstance(roots[0], SequenceNode):
                return {"models": self._plain(roots[0], "$.models")}
            return self._plain(roots[0], "$")
        except YAMLError as error:
            problem = str(getattr(error, "problem", "a control character"))[:100]
            is_unclosed = re.search("end of stream|stream end|could not find", problem)
            mark = getattr(error, "context_mark" if is_unclosed else "problem_mark", None)
            line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
            raise _LineError(
                line + 1,
                f"not valid YAML ({problem}). Check the indentation, the brackets and the space "
                "after each colon. A value that starts with * or ends with : needs quotes.",
            ) from None
        except (RecursionError, ValueError, AssertionError, OverflowError):
            raise _LineError(1, "this is not YAML, or it nests too deeply.") from None

    def _plain(self, node: Node, path: str) -> Any:
        """Dicts, lists and text. A key's case and word breaks do not matter."""
        self._lines.setdefault(path, _line(node))
        self._values += 1
        if self._values > _MAX_VALUES:
            raise _LineError(_line(node), f"the plan has over {_MAX_VALUES:,} values.")
        if isinstance(node, ScalarNode):
            if "\ufffd" in node.value:
                raise _LineError(_line(node), "this value is not UTF-8. Save the file as UTF-8.")
            return None if node.value.strip().lower() in ("", "~", "null") else node.value.strip()
        if isinstance(node, SequenceNode):
            return [self._plain(item, f"{path}[{index}]") for index, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        for typed, value in node.value:
            key = typed.value.lower() if isinstance(typed, ScalarNode) else ""
            key = re.sub("^max[- ]?size$", "max_size", key)
            if not re.fullmatch(r"\w+|<<", key):
                raise _LineError(_line(typed), f"this is not a key. {_FORM}")
            if key in own:
                raise _LineError(_line(typed), f"`{key}` is given twice. Is a `-` missing?")
            if value.value == "" and not value.style:
                raise _LineError(_line(typed), f"`{key}` has no value. Give one, or remove it.")
            self._lines[f"{path}.{key}"] = _line(typed)
            own[key] = self._plain(value, f"{path}.{key}")
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise _LineError(_line(node), "`<<` takes keys, or a list of such.")
            own = other | own
        return own

    @contextlib.contextmanager
    def _at(self, path: str, key: str = "") -> Iterator[None]:
        """Gives a value's error its line."""
        try:
            yield
        except UsageError as error:
            line = self._lines.get(f"{path}.{key}") or self._lines.get(path, 1)
            raise _LineError(line, str(error)) from None

    def _model(self, model: _WrittenModel | str, path: str) -> PlannedModel:
        model = _WrittenModel(model) if isinstance(model, str) else model
        with self._at(path, "source"):
            source = _source(model.source, self._folder)
        with self._at(path, "share"):
            share = None if model.share is None else parse_part(model.share, what="share")
        chosen: dict[str, Any] = {}
        for key in ("stack", "names", "stage", "layers"):
            value = getattr(model, key)
            chosen[key] = "/".join(value) if key == "stage" and isinstance(value, list) else value
            with self._at(path, key):
                selection = Selection.of(**chosen, by_layer=True)
        with self._at(path, "whole"):
            if (whole := (model.whole or "false").lower()) not in (*_TRUE, *_FALSE):
                raise UsageError(f"Cannot read whole {shown(model.whole)}. Write true or false.")
            if whole in _TRUE and not selection.is_all:
                raise UsageError("`whole: true` takes every file. Remove it, or the selection.")
        return PlannedModel(source, share, selection, whole in _TRUE)


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _source(text: str, folder: str) -> str:
    """A relative path counts from the plan's folder."""
    if re.match(r"(?i)source\s*[:=]", text):
        raise UsageError("write `source: ...`, with a colon and a space.")
    if re.search(r"(?i)\s(share|layers|stage|names|stack|whole)\s*[:=]", text):
        raise UsageError("a key after this source lacks its own line, or a space after its colon.")
    before, *pattern = re.split(rf"\*|{re.escape(TEMPLATE)}", text, maxsplit=1)
    fixed = before[: before.rfind("/") + 1] if pattern else split_variant(text)[0]
    is_here = text.startswith(("./", "../")) or os.path.exists(os.path.join(folder, fixed))
    return os.path.join(folder, text) if is_here else text
