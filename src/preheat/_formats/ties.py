"""Tied tensors: a safetensors file holds one, and its metadata gives the other names."""

import contextlib
from collections.abc import Hashable, Iterable

import msgspec

from preheat._manifest import DECODE_ERRORS, Header, TensorInfo

TIES_KEY = "preheat.ties"


def find_ties(places: Iterable[tuple[TensorInfo, Hashable]]) -> dict[str, str]:
    """For each tensor whose bytes lie where an earlier one's do, the name of that one."""
    first, ties = dict[Hashable, str](), dict[str, str]()
    for info, place in places:
        if info.size and (kept := first.setdefault(place, info.name)) != info.name:
            ties[info.name] = kept
    return ties


def tie_metadata(ties: dict[str, str]) -> dict[str, str]:
    """`ties` has, for each name that is left out, the one that the file holds."""
    return {TIES_KEY: msgspec.json.encode(ties).decode()} if ties else {}


def ties_of(header: Header | None) -> dict[str, str]:
    """Tools copy metadata to files with other tensors: only the ties that still hold count."""
    text = (header.metadata or {}).get(TIES_KEY) if header else None
    if header is not None and isinstance(text, str):
        with contextlib.suppress(*DECODE_ERRORS):
            ties = msgspec.json.decode(text, type=dict[str, str])
            held = {tensor.name for tensor in header.tensors}
            return {name: kept for name, kept in ties.items() if kept in held and name not in held}
    return {}
