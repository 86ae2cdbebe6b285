"""The commands that manage the cache: ls, rm, prune, pin, unpin and verify."""

import sys
from typing import Annotated

import msgspec
import typer
from msgspec.structs import asdict

from preheat._cache import Cache, CachedModel, Verification, core_of, inventory, upkeep
from preheat._cache.settings import parse_budget
from preheat._cli import options
from preheat._cli.output import (
    ago,
    counted,
    layers_held,
    say,
    say_json,
    say_table,
    short_revision,
    tell,
)
from preheat._errors import UsageError
from preheat._origins import parse_source
from preheat._transfer import CallContext
from preheat._units import format_size, parse_age

OptionalSource = Annotated[
    str | None, typer.Argument(metavar="[SOURCE]", help="One model. By default, all.")
]


def _label(model: CachedModel | Verification) -> str:
    return f"{model.source} ({short_revision(model.revision)})"


def _ls_remote(source: str | None, json: bool) -> None:
    from preheat._cache.files import pushing

    if source is None:
        raise UsageError("Say whose revisions to list: preheat ls preheat://org/name --remote")
    place = pushing.parse_target(source)
    found = pushing.list_revisions(core_of(), place, CallContext())
    if json:
        return say_json([{"source": str(place.at(it.revision))} | asdict(it) for it in found])
    rows = [
        (
            place.at(it.revision),
            format_size(it.size),
            ago(it.pushed),
            " ".join(["(current)"] * it.current + it.tags),
        )
        for it in found
    ]
    say_table(("SOURCE", "SIZE", "PUSHED", "TAGS"), rows, right="SIZE")


def ls(
    source: OptionalSource = None,
    remote: Annotated[
        bool, typer.Option("--remote", help="List the revisions that were pushed to SOURCE.")
    ] = False,
    json: options.Json = False,
) -> None:
    """List the cached models, or a pushed model's revisions."""
    if remote:
        return _ls_remote(source, json)
    core = core_of()
    held = inventory.held_models(core)
    if source is not None:
        held = inventory.matching(core, parse_source(source), held)
    models = inventory.describe(core, held)
    if json:
        return say_json(models)
    rows = [
        (
            model.source,
            short_revision(model.revision),
            format_size(model.size),
            layers_held(model.layers, complete=model.complete),
            ago(model.last_used),
            " ".join(
                ["pulled"] * bool(model.path)
                + ["shared"] * bool(model.shared)
                + ["pinned"] * model.pinned
            ),
        )
        for model in models
    ]
    if rows:
        say_table(("MODEL", "REVISION", "SIZE", "LAYERS", "LAST USE", ""), rows, right="SIZE")
    budget = "" if core.budget is None else f" of {format_size(core.budget.max_size)}"
    usage = format_size(core.store.usage())
    shared = sum(core.store.shared().values())
    more = f", and {format_size(shared)} shared by links with other folders" if shared else ""
    tell(f"{counted(len(models), 'model')}; {usage}{budget} in {core.settings.path}{more}")


def _say_removal(removal: upkeep.Removal, *, dry_run: bool) -> None:
    for model in removal.models:
        say(
            f"{'Would remove' if dry_run else 'Removed'} {_label(model)}, {format_size(model.size)}"
        )
    for model in removal.shrunk:
        say(f"{'Would drop' if dry_run else 'Dropped'} the coldest layers of {_label(model)}")
    say(f"{'Would free' if dry_run else 'Freed'} {format_size(removal.freed)}")


def rm(
    source: options.Source,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    json: options.Json = False,
) -> None:
    """Remove a model from the cache: every revision, unless one is named."""
    core, parsed = core_of(), parse_source(source)
    if not yes:
        removal = upkeep.remove(core, parsed, dry_run=True)
        for model in removal.models:
            tell(f"{_label(model)}, {format_size(model.size)}")
        print(f"Remove, and free {format_size(removal.freed)}? [y/N] ", end="", file=sys.stderr)
        sys.stderr.flush()
        answer = sys.stdin.readline()
        if not answer:
            tell("")
            raise UsageError("Nothing was removed, as there was no answer. Pass --yes.")
        if answer.strip().lower() not in ("y", "yes"):
            tell("Nothing was removed.")
            raise typer.Exit(1)
    removal = upkeep.remove(core, parsed)
    if json:
        return say_json({"removed": removal.models, "freed": removal.freed})
    _say_removal(removal, dry_run=False)


def prune(
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Evict down to this (default: PREHEAT_MAX_SIZE)."),
    ] = None,
    older_than: options.OlderThan = None,
    dry_run: options.DryRun = False,
    json: options.Json = False,
) -> None:
    """Remove leftovers and old revisions and, if asked, models by age or down to a size.

    A revision is old once its branch has moved on to one of which as much is cached.
    Pinned models stay, and so do imports and uploads that no origin is known to have.
    """
    core = core_of()
    size = core.settings.max_size if max_size is None else parse_budget(max_size, what="--max-size")
    age = None if older_than is None else parse_age(older_than)
    removal = upkeep.prune(core, max_size=size, older_than=age, dry_run=dry_run)
    if json:
        say_json({"removed": removal.models, "shrunk": removal.shrunk, "freed": removal.freed})
    else:
        _say_removal(removal, dry_run=dry_run)
    if size is not None and not dry_run and core.store.sizes() and core.store.usage() > size:
        left = format_size(core.store.usage())
        tell(f"warning: {left} is left, which is pinned or in use, or an only copy.")


def _set_pin(source: str, pinned: bool, json: bool) -> None:
    core = core_of()
    models = inventory.describe(core, upkeep.pin(core, parse_source(source), pinned))
    if json:
        return say_json(models)
    for model in models:
        say(f"{'Pinned' if pinned else 'Unpinned'} {_label(model)}")


def pin(source: options.Source, json: options.Json = False) -> None:
    """Keep a cached model from being evicted, pruned or removed."""
    _set_pin(source, True, json)


def unpin(source: options.Source, json: options.Json = False) -> None:
    """Let a pinned model go again."""
    _set_pin(source, False, json)


def verify(
    source: OptionalSource = None,
    repair: Annotated[bool, typer.Option("--repair", help="Fetch the damaged blocks.")] = False,
    json: options.Json = False,
) -> None:
    """Hash what is cached again. Exits 1 if any of it is damaged."""
    results = Cache().verify(source, repair=repair)
    if json:
        say_json([msgspec.to_builtins(result) | {"ok": result.ok} for result in results])
    for result in () if json else results:
        state = "repaired" if result.repaired else "ok" if result.ok else "DAMAGED"
        say(f"{_label(result)}: {state}, {format_size(result.checked)}, verified: {result.level}")
        for path, spans in result.damaged.items():
            size = format_size(sum(end - start for start, end in spans))
            say(f"  {path}: {size} in {counted(len(spans), 'place')}, from byte {spans[0][0]}")
    if not results:
        tell("The cache is empty.")
    if failed := [result for result in results if not result.ok]:
        reason = next((result.error for result in failed if result.error), "")
        tell(f"error: {reason or 'The cache is damaged. Run `preheat verify --repair`.'}")
        raise typer.Exit(1)
