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
    no_tls: Annotated[
        bool,
        typer.Option(
            "--no-tls",
            help="For a program that ignores SSL_CERT_FILE. If it takes HF_ENDPOINT to another "
            "machine, any account there can get its token.",
        ),
    ] = False,
    quiet: options.Quiet = False,
) -> None:
    """Run a program, unchanged, with its downloads from the hub going through Preheat."""
    if not command or not command[0]:
        raise UsageError("Give the program after `--`: preheat run -- python train.py")
    settings = Settings.read(None, None, None, None, None, None)
    quiet = quiet or flag("HF_HUB_DISABLE_PROGRESS_BARS")
    try:
        launch(command, settings, tls=not no_tls, quiet=quiet)
    except OSError as error:
        tell(f"error: Cannot run {shown(command[0])}: {error.strerror}.")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
