"""`preheat run`."""

from typing import Annotated

import typer

from preheat._cache.settings import Settings
from preheat._cli import options
from preheat._cli.output import tell
from preheat._errors import UsageError
from preheat._run.launch import launch
from preheat._system.settings import flag
from preheat._units import shown


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND [ARGS]...", help="Any program.")
    ] = None,
    quiet: options.Quiet = False,
) -> None:
    """Run a program, unchanged, with its downloads from the hub going through Preheat."""
    if not command or not command[0]:
        raise UsageError("Give the program after `--`: preheat run -- python train.py")
    settings = Settings.read(None, None, None, None, None, None)
    try:
        launch(command, settings, quiet=quiet or flag("HF_HUB_DISABLE_PROGRESS_BARS"))
    except OSError as error:
        tell(f"error: Cannot run {shown(command[0])}: {error.strerror}.")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
