"""The `preheat` command. Only the module of the command that was asked for is imported."""

import gc
import importlib
import os
import sys
import warnings
from typing import Annotated, Any

import typer

import preheat
from preheat._cli.output import tell
from preheat._errors import Error, PreheatWarning, UsageError

# Each command's module, and the function or group of commands in it.
COMMANDS = {
    "run": "run:run",
    "pull": "pull:pull",
    "push": "push:push",
    "inspect": "inspect:inspect",
    "ls": "manage:ls",
    "rm": "manage:rm",
    "prune": "manage:prune",
    "pin": "manage:pin",
    "unpin": "manage:unpin",
    "verify": "manage:verify",
    "export": "files:export",
    "import": "files:import_",
    "hash": "files:hash_",
    "split": "files:split",
    "serve": "serve:serve",
    "peers": "peers:peers",
    "llama": "llama:app",
    "preload": "preload:preload",
    "profile": "profile:profile",
    "simulate": "simulate:simulate",
}
_LONG_LIVED = ("run", "serve", "preload")
# The collector would walk a large model's tensors again and again, and a short command leaves it
# little to find.
_RARELY = 200_000


def _print_version(asked: bool) -> None:
    if asked:
        print(f"preheat {preheat.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Load just the model weights a node needs: in parallel, verified and cached."""


def build(names: list[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        module, _, attribute = COMMANDS[name].partition(":")
        command = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # All that follows the name of a program is its own.
            app.command(name, context_settings={"allow_interspersed_args": name != "run"})(command)
    return app


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tell(f"warning: {message}")


def main() -> None:
    """Exits 0, 1 for a failure, 2 for usage, or 130 for Ctrl-C."""
    warnings.showwarning = _show_warning
    warnings.simplefilter("default", PreheatWarning)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it was closed, as by `2>&-`
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        stream = getattr(sys, name)
        if hasattr(stream, "reconfigure") and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
    try:
        asked = [name for name in sys.argv[1:2] if name in COMMANDS]
        if asked and asked[0] not in _LONG_LIVED:
            gc.freeze()
            gc.set_threshold(_RARELY)
        try:
            build(asked or list(COMMANDS))(prog_name="preheat")
        finally:
            sys.stdout.flush()
    except Error as error:
        tell(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        from preheat._transfer import abandon_writes

        abandon_writes()
        sys.exit(130)
    except BrokenPipeError:  # as in `preheat ls | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        tell(f"error: {where}{error.strerror or error}.")
        sys.exit(1)
