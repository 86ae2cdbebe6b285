"""Plans as people write them."""

import os
import re

from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode

from preheat._errors import UsageError, warn
from preheat._origins.source import TEMPLATE, split_variant
from preheat._preload import yamlfile
from preheat._preload.plan import Plan, Wish
from preheat._preload.typed import parse_part, read_text
from preheat._selection import Selection
from preheat._units import shown

MAX_PLAN_SIZE = 1_000_000
_SELECTORS = ("layers", "stage", "names", "stack")
_TRUTHS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "0"), False
)
_ROUNDING = 0.02  # three shares of 0.34 are meant as thirds


def read_plan(path: str | os.PathLike[str]) -> Plan:
    name = os.fspath(path)
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(name)))
    text = read_text(path, "plan", MAX_PLAN_SIZE)
    plan = yamlfile.parse(name, text, lambda root: _plan(root, folder))
    total = sum(wish.share or 0 for wish in plan.models)
    if total > 1 + _ROUNDING + 1e-9:
        warn(f"The shares in {name} add up to {total:.0%}. They still give the order.")
    return plan


def _plan(root: Node, folder: str) -> Plan:
    keys = (
        {"models": root}
        if isinstance(root, SequenceNode)
        else yamlfile.keys_of(root, ("max_size", "models"), "a plan")
    )
    plan = Plan()
    if "models" in keys:
        models = [node for node in yamlfile.items_of(keys["models"]) if not yamlfile.is_blank(node)]
        plan = Plan(tuple(_wish(node, folder) for node in models))
    if "max_size" in keys:
        with yamlfile.at(keys["max_size"]):
            plan = plan.sized(yamlfile.text_of(keys["max_size"], "max_size"))
    return plan


def _wish(node: Node, folder: str) -> Wish:
    keys = (
        {"source": node}
        if isinstance(node, ScalarNode)
        else yamlfile.keys_of(node, ("source", "share", *_SELECTORS, "whole"), "a model")
    )
    if "source" not in keys:
        raise yamlfile.LineError(yamlfile.line_of(node), "this model has no `source`.")
    share, whole, chosen = None, False, dict[str, object]()
    for key, value in keys.items():
        with yamlfile.at(value):
            if key in ("layers", "names", "stage") and isinstance(value, SequenceNode):
                items = [yamlfile.text_of(item, key) for item in yamlfile.items_of(value)]
                chosen[key] = "/".join(items) if key == "stage" else items
            elif key == "source":
                source = _source(yamlfile.text_of(value, key), folder)
            elif key == "share":
                share = parse_part(yamlfile.text_of(value, key), what="share")
            elif key == "whole":
                whole = _truth(yamlfile.text_of(value, key))
            else:
                chosen[key] = yamlfile.text_of(value, key)
            selection = Selection.of(**chosen)
            if whole and not selection.is_all:
                raise UsageError("`whole: true` takes every file. Remove it, or the selection.")
    return Wish(source, share, selection, whole)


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


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise UsageError(f"Cannot read whole {shown(text)}. Write true or false.")
    return _TRUTHS[text.lower()]
