"""`preheat push`."""

from typing import Annotated

import typer

from preheat._cache import core_of
from preheat._cache.files import pushing
from preheat._cli import options
from preheat._cli.output import say_json, say_path
from preheat._formats.pulling import FileFilter
from preheat._transfer import watched


def push(
    source: options.Source,
    dest: Annotated[
        str, typer.Argument(metavar="DEST", help="preheat://org/name, a bucket prefix or a folder.")
    ],
    tag: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also name the revision: DEST@NAME.")
    ] = None,
    keep: Annotated[
        int | None,
        typer.Option(metavar="N", help="Then remove all but the N newest, and those with tags."),
    ] = None,
    all_: options.All = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Publish a new revision of a model, whole or not at all, and print its pinned source."""
    place, wanted = pushing.parse_target(dest), FileFilter.of(all_, include, exclude)
    with watched(not quiet, str(place)) as call:
        pushed = pushing.push(core_of(), source, place, call, wanted, tag=tag, keep=keep)
    if json:
        say_json({"source": str(pushed.source), "size": pushed.size, "sent": pushed.sent})
    else:
        say_path(pushed.source)
