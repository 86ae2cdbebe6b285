"""`preheat pull`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from preheat._cache import OpenedModel, core_of, filling, hub_cache
from preheat._cache.following import Follower
from preheat._cli import options
from preheat._cli.output import counted, exit_0_on_sigterm, say, say_json, say_path, tell_error
from preheat._errors import Error, UsageError
from preheat._formats.pulling import FileFilter
from preheat._model import OUTSIDE
from preheat._origins import Source, parse_source
from preheat._origins.parsing import at_revision
from preheat._transfer import CallContext, watched
from preheat._units import format_ranges, format_size

_Fetch = Callable[[OpenedModel, CallContext], dict[str, Any]]
_Report = Callable[[dict[str, Any]], None]


def pull(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=options.FORMS)],
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="A branch, tag or commit, as after an @.")
    ] = None,
    layers: options.Layers = None,
    stage: options.Stage = None,
    names: options.Names = None,
    stack: options.Stack = None,
    all_: options.All = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    verify: options.Verify = False,
    hf_cache: Annotated[
        bool, typer.Option("--hf-cache", help="Put it in the Hugging Face cache too, by links.")
    ] = False,
    exo: Annotated[bool, typer.Option("--exo", help="Put it where exo looks.")] = False,
    name: Annotated[
        str | None, typer.Option("--as", metavar="ORG/NAME", help="With --exo: its name there.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep running, and do the same for each new version.")
    ] = False,
    interval: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="How often --follow asks an origin that cannot tell it: 5s, or 30s for the hub.",
        ),
    ] = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Fetch models and print their folders, or fetch just a selection.

    Every option holds for each source, and each gets one line, in order. If one of several fails,
    its line is empty, the rest are fetched, and the exit status is 1.
    """
    selection = options.selection(layers, stage, names, stack)
    parsed = [*map(parse_source, sources)]
    if revision is not None:
        parsed = [at_revision(source, revision) for source in parsed]
    if len(parsed) > 1 and (follow or name is not None):
        raise UsageError(f"{'--follow' if follow else '--as'} takes one source. Run it for each.")
    if interval is not None and not follow:
        raise UsageError("--interval goes with --follow.")
    wanted = FileFilter.of(all_, include, exclude)
    wanted.check(selection)
    if hf_cache and not (selection.is_all and all(it.scheme == "hf" for it in parsed)):
        raise UsageError(
            "--hf-cache takes a whole model from the hub: an hf:// source, and no selection."
        )
    pull_whole = hub_cache.pull if hf_cache else filling.pull
    if (name is not None and not exo) or (exo and hf_cache):
        raise UsageError("--as goes with --exo, and --hf-cache does not.")

    def fetch(opened: OpenedModel, call: CallContext) -> dict[str, Any]:
        if exo:
            from preheat._cache.files.exo import pull_for_exo

            path = pull_for_exo(opened, name, selection, wanted, call, verify=verify)
            return {"source": str(opened.source), "path": path}
        if selection.is_all:
            return {
                "source": str(opened.source),
                "path": pull_whole(opened, call, wanted, verify=verify),
            }
        picked = filling.fill_selection(opened, selection, call, verify=verify, ahead=False)
        return {
            "source": str(opened.source),
            "path": None,
            "tensors": len(picked.names or ()),
            "layers": [layer for layer in picked.layers or () if layer != OUTSIDE],
        }

    def counting(opened: OpenedModel, call: CallContext) -> dict[str, Any]:
        return fetch(opened, call) | {"size": call.progress.total, "fetched": call.progress.fetched}

    def report(result: dict[str, Any]) -> None:
        if json:
            say_json(result, one_line=follow or len(parsed) > 1)
        else:
            _say(result)
        sys.stdout.flush()

    if follow:
        _follow(parsed[0], counting, report, interval, quiet=quiet)
    else:
        _pull_each(parsed, counting, report, quiet=quiet)


def _say(result: dict[str, Any]) -> None:
    if "error" in result:
        say()
    elif result["path"]:
        say_path(result["path"])
    else:
        within = f", layers {format_ranges(result['layers'])}" if result["layers"] else ""
        say(
            f"{result['source']}: {counted(result['tensors'], 'tensor')}{within}, "
            f"{format_size(result['size'])} ({format_size(result['fetched'])} fetched)"
        )


def _pull_each(sources: list[Source], fetch: _Fetch, report: _Report, *, quiet: bool) -> None:
    core, has_failed = core_of(), False

    def fetch_and_keep(opened: OpenedModel) -> dict[str, Any]:
        """A budget must not evict a model whose folder has been printed, to fit the next."""
        result = fetch(opened, call)
        if len(sources) > 1:
            files = opened.content.files
            kept.enter_context(core.lease(files[path].key for path in opened.record.paths))
        return result

    with contextlib.ExitStack() as kept:
        for source in sources:
            try:
                with watched(not quiet, str(source)) as call:
                    result = core.run(source, call, fetch_and_keep)
            except Error as error:
                if len(sources) == 1:
                    raise
                tell_error(error, source)
                has_failed, result = True, {"source": str(source), "error": str(error)}
            report(result)
    raise typer.Exit(1 if has_failed else 0)


def _follow(
    source: Source, fetch: _Fetch, report: _Report, interval: str | None, *, quiet: bool
) -> None:
    seconds = None if interval is None else options.seconds(interval)
    exit_0_on_sigterm()
    with Follower(core_of(), source, fetch, check_every=seconds, progress=not quiet) as follower:
        for result in follower:
            report(result)
