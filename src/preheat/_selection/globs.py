"""Narrows a selection's tensors to its names and globs."""

import fnmatch
import re
from collections.abc import Sequence

from preheat._errors import NotFoundError
from preheat._selection.selection import Selection
from preheat._selection.stacks import listed
from preheat._units import shown

_GLOB = re.compile(r"[*?[]")


def matching(
    chosen: list[str], selection: Selection, names: Sequence[str], *, is_partial: bool
) -> list[str]:
    """Those of `chosen` that match. Each glob must match one of `names`, unless `is_partial`."""
    known = set(names)
    matched: set[str] = set()
    for glob in selection.names or ():
        if glob in known:
            matched.add(glob)
            continue
        found: list[str] = []
        if _GLOB.search(glob):
            found = list(filter(re.compile(fnmatch.translate(glob)).match, names))
        if not found and not is_partial:
            raise NotFoundError(f"No tensor matches {shown(glob)}. {_hint(glob, names)}")
        matched.update(found)
    both = [name for name in chosen if name in matched]
    if not both:
        where = f"stage {selection.stage}" if selection.stage else "the layers asked for"
        raise NotFoundError(
            f"No tensor in {where} matches {listed(selection.names or ())}. "
            f"The tensors there are {listed(chosen, 4) or 'none'}."
        )
    return both


def _hint(glob: str, names: Sequence[str]) -> str:
    if not names:
        return "The model has no tensors."
    text = glob.strip("*")
    if text and (name := next((name for name in names if text in name), None)):
        return f"A glob must match the whole name: {shown(f'*{text}*')} finds {shown(name)}."
    return f"The model has {listed(names, 4)}."
