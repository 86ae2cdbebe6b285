"""The `preheat` command. Only the module of the command that was asked for is imported."""

import gc
import importlib
import os
import sys
import warnings
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup

import preheat
from preheat._cli.output import tell, tell_error
from preheat._errors import Error, PreheatWarning, UsageError


class CommandEntry(NamedTuple):
    """What is known of a command before its module is imported."""

    place: str
    """Its module, and the function or group of commands in it."""
    summary: str


GROUPS = {
    "Get models": {
        "run": CommandEntry(
            "run:run", "Run a program, unchanged, with faster downloads from the hub"
        ),
        "pull": CommandEntry("pull:pull", "Fetch models, or some of their layers"),
        "preload": CommandEntry("preload:preload", "Fetch the likeliest models ahead of time"),
        "inspect": CommandEntry("inspect:inspect", "Show a model's layers, dtypes and stages"),
    },
    "Share them": {
        "serve": CommandEntry("serve:serve", "Share this cache over HTTP"),
        "peers": CommandEntry("peers:peers", "List the servers in reach, and what each has"),
        "push": CommandEntry("push:push", "Publish a new revision of a model"),
        "llama": CommandEntry("llama:app", "Run llama.cpp on RPC workers"),
    },
    "Manage the cache": {
        "ls": CommandEntry("manage:ls", "List the cached models"),
        "rm": CommandEntry("manage:rm", "Remove a model"),
        "prune": CommandEntry("manage:prune", "Remove leftovers, or models by age or size"),
        "pin": CommandEntry("manage:pin", "Keep a model from being evicted"),
        "unpin": CommandEntry("manage:unpin", "Let a pinned model go again"),
        "verify": CommandEntry("manage:verify", "Hash what is cached again, and repair it"),
    },
    "Move and prepare files": {
        "export": CommandEntry("files:export", "Write a model's files to a folder"),
        "import": CommandEntry(
            "files:import_", "Copy files into the cache, for use with no network"
        ),
        "hash": CommandEntry("files:hash_", "Write a manifest of hashes beside weights"),
        "split": CommandEntry("files:split", "Write a model with a layer a file"),
    },
    "Measure and set up": {
        "doctor": CommandEntry("doctor:doctor", "Say what bounds a cold start, and what to change"),
        "profile": CommandEntry("profile:profile", "Time a load, layer by layer"),
        "simulate": CommandEntry("simulate:simulate", "Find how large a cache your requests need"),
        "completion": CommandEntry(
            "completion:completion", "Print a shell's script for the Tab key"
        ),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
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


class _GroupedCommands(TyperGroup):
    """Lists the commands by the job that they do."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, group in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), it.summary) for name, it in group.items()])


def build(names: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_GroupedCommands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        module, _, attribute = COMMANDS[name].place.partition(":")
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
        tell_error(error)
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
