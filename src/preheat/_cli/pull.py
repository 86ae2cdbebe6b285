"""`preheat pull`."""

from typing import Annotated, Any

import typer

from preheat._cache import OpenedModel, core_of, filling, hub_cache
from preheat._cli import following, options
from preheat._cli.output import counted, say, say_json, say_path
from preheat._errors import UsageError
from preheat._formats.pulling import FileFilter
from preheat._model import OUTSIDE
from preheat._origins import parse_source
from preheat._transfer import CallContext, watched
from preheat._units import format_ranges, format_size


def pull(
    source: options.Source,
    layers: options.Layers = None,
    stage: options.Stage = None,
    names: options.Names = None,
    stack: options.Stack = None,
    all_: options.All = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    verify: Annotated[bool, typer.Option("--verify", help="Hash cached bytes again.")] = False,
    hf_cache: Annotated[
        bool, typer.Option("--hf-cache", help="Put it in the Hugging Face cache too, by links.")
    ] = False,
    exo: Annotated[bool, typer.Option("--exo", help="Put it where exo looks.")] = False,
    name: Annotated[
        str | None, typer.Option("--as", metavar="ORG/NAME", help="With --exo: its name there.")
    ] = None,
    follow: following.Follow = False,
    interval: following.Interval = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Fetch a model and print its folder, or fetch just a selection."""
    selection, parsed = options.selection(layers, stage, names, stack), parse_source(source)
    wanted = FileFilter.of(all_, include, exclude)
    wanted.check(selection)
    if hf_cache and not (selection.is_all and parsed.scheme == "hf"):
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
            (following.say_line if follow else say_json)(result)
        elif result["path"]:
            say_path(result["path"])
        else:
            within = f", layers {format_ranges(result['layers'])}" if result["layers"] else ""
            say(
                f"{result['source']}: {counted(result['tensors'], 'tensor')}{within}, "
                f"{format_size(result['size'])} ({format_size(result['fetched'])} fetched)"
            )

    if follow:
        return following.each_version(parsed, counting, report, interval, quiet=quiet)
    with watched(not quiet, str(parsed)) as call:
        result = core_of().run(parsed, call, lambda opened: counting(opened, call))
    report(result)
