"""The arguments and options that several commands take."""

from typing import Annotated

import typer

from preheat._selection import Selection
from preheat._units import parse_age

FORMS = "hf://org/name[@revision][/path], preheat://, s3://, gs://, az://, https://, a path."

Source = Annotated[str, typer.Argument(metavar="SOURCE", help=FORMS)]
Layers = Annotated[
    str | None,
    typer.Option(metavar="A:B", help="Only these layers: 8, 8:12 (12 is left out) or 1,3,8:12."),
]
Stage = Annotated[
    str | None,
    typer.Option(
        metavar="R/N", help="All that one stage of a pipeline needs: 0/4 (from zero), or 0:10."
    ),
]
Names = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Only tensors whose names match. May be repeated."),
]
Stack = Annotated[
    str | None,
    typer.Option(metavar="PREFIX", help="Count layers in this stack, not in the largest."),
]
All = Annotated[
    bool, typer.Option("--all", help="Take second copies of the weights and training state too.")
]
Include = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Also take the files that match. May be repeated."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Never take the files that match. May be repeated."),
]
Verify = Annotated[bool, typer.Option("--verify", help="Hash cached bytes again.")]
OlderThan = Annotated[
    str | None, typer.Option(metavar="AGE", help="Remove models unused for this long: 30d.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")]


def selection(
    layers: str | None,
    stage: str | None,
    names: list[str] | None,
    stack: str | None,
    *,
    by_layer: bool = False,
) -> Selection:
    return Selection.of(
        layers=layers, stage=stage, names=names or None, stack=stack, by_layer=by_layer
    )


def seconds(interval: str) -> float:
    """Of an `--interval`, in which a bare number is seconds."""
    return parse_age(interval + "s" * interval.replace(".", "").isdigit())
