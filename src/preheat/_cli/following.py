"""`preheat pull --follow`."""

import json
import signal
import sys
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
import typer

from preheat._cache import OpenedModel, core_of
from preheat._cache.following import Follower
from preheat._origins import Source
from preheat._transfer import CallContext
from preheat._units import parse_age

T = TypeVar("T")

Follow = Annotated[
    bool, typer.Option("--follow", help="Keep running, and do the same for each new version.")
]
Interval = Annotated[
    str | None,
    typer.Option(
        "--interval",
        metavar="TIME",
        help="How often --follow asks an origin that cannot tell it: 5s, or 30s for the hub.",
    ),
]


def say_line(value: object) -> None:
    """JSON on one line, so that a script can read it as it comes."""
    print(json.dumps(msgspec.to_builtins(value, enc_hook=str)))


def each_version(
    source: Source,
    fetch: Callable[[OpenedModel, CallContext], T],
    report: Callable[[T], object],
    interval: str | None,
    *,
    quiet: bool,
) -> None:
    """Until SIGTERM, on which it exits 0."""
    seconds = None
    if interval is not None:
        seconds = parse_age(interval + "s" * interval.replace(".", "").isdigit())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Follower(core_of(), source, fetch, check_every=seconds, progress=not quiet) as follower:
        for result in follower:
            report(result)
            sys.stdout.flush()
