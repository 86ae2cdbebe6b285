"""The commands that manage a llama.cpp worker's cache: ls, rm, prune and verify."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from preheat._cache import core_of
from preheat._cache.nearest import suggest
from preheat._cache.settings import parse_budget
from preheat._cli import options
from preheat._cli.output import ago, counted, layers_held, say, say_json, say_table, tell
from preheat._errors import Error, NotFoundError
from preheat._llama import placement
from preheat._llama.folder import (
    EntryFolder,
    EntryRemoval,
    ModelClaim,
    default_path,
    named,
    unclaimed,
)
from preheat._llama.records import EntryHashes
from preheat._llama.seed import Seeder, faults
from preheat._llama.weights import GgufModel
from preheat._manifest import Level
from preheat._origins import Source, parse_source
from preheat._transfer import CallContext, watched
from preheat._units import format_size, parse_age

OptionalSource = Annotated[
    str | None,
    typer.Argument(metavar="[SOURCE]", help="One model, whose entries are claimed first."),
]
_ANY_LAYER = 1 << 30


def worker_folder() -> EntryFolder:
    return EntryFolder(default_path(os.environ))


def open_weights(source: Source, call: CallContext) -> contextlib.closing[GgufModel]:
    return contextlib.closing(core_of().run(source, call, lambda it: GgufModel(it, call)))


def _claims(folder: EntryFolder, source: str | None) -> list[ModelClaim]:
    """Every model, or those that a source names. The source is opened only if that may add any."""
    entries = folder.entries()
    claims = folder.claims(entries)
    if source is None:
        return claims
    parsed = parse_source(source)
    keys = {claim.record.key for claim in named(claims, parsed)}
    if entries and (not keys or unclaimed(entries, claims)):
        try:
            with open_weights(parsed, CallContext()) as weights:
                Seeder(folder, weights).adopt()
                keys.add(weights.key)
        except Error as error:
            if not keys:
                suggest(error, parsed, (claim.record for claim in claims))
                raise
    if found := [claim for claim in folder.claims(entries) if claim.record.key in keys]:
        return found
    missing = NotFoundError(f"{folder.path} has nothing of {parsed}. `preheat llama ls` lists it.")
    suggest(missing, parsed, (claim.record for claim in claims))
    raise missing


def _described(claim: ModelClaim) -> dict[str, Any]:
    held = (name for name, it in claim.record.tensors.items() if it.fnv1a64 in claim.entries)
    layers = {placement.layer_of(name, _ANY_LAYER) for name in held}
    return {
        "source": claim.record.source,
        "layers": sorted(layer for layer in layers if layer is not None and layer < _ANY_LAYER),
        "entries": len(claim.entries),
        "size": claim.size,
        "last_used": claim.used,
    }


def ls(source: OptionalSource = None, json: options.Json = False) -> None:
    """On a worker: list the models in llama.cpp's cache."""
    folder = worker_folder()
    models = [_described(claim) for claim in reversed(_claims(folder, source))]
    entries = folder.entries()
    rest = [entries[name].size for name in unclaimed(entries, folder.claims(entries))]
    total = sum(stored.size for stored in entries.values())
    if json:
        others = {"entries": len(rest), "size": sum(rest)}
        return say_json({"path": folder.path, "size": total, "models": models, "unclaimed": others})
    rows = [
        (
            model["source"],
            layers_held(model["layers"]),
            model["entries"],
            format_size(model["size"]),
            ago(model["last_used"]),
        )
        for model in models
    ]
    if rest:
        rows.append(("(unclaimed)", "", len(rest), format_size(sum(rest)), ""))
    if rows:
        say_table(("MODEL", "LAYERS", "ENTRIES", "SIZE", "LAST USE"), rows, right="ENTRIES SIZE")
    tell(f"{counted(len(models), 'model')}; {format_size(total)} in {folder.path}")


def _remove(folder: EntryFolder, removal: EntryRemoval, *, dry_run: bool, json: bool) -> None:
    if not dry_run:
        folder.remove(removal.claims, removal.names)
    if json:
        return say_json({"removed": [*map(_described, removal.claims)], "freed": removal.freed})
    for claim in removal.claims:
        say(f"{'Would remove' if dry_run else 'Removed'} {claim.record.source}")
    say(f"{'Would free' if dry_run else 'Freed'} {format_size(removal.freed)}")


def rm(source: options.Source, dry_run: options.DryRun = False, json: options.Json = False) -> None:
    """On a worker: remove a model's entries, but for those that another model has too."""
    folder = worker_folder()
    _remove(folder, folder.plan_removal(_claims(folder, source)), dry_run=dry_run, json=json)


def prune(
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Remove the least recently used models, down to this."),
    ] = None,
    older_than: options.OlderThan = None,
    with_unclaimed: Annotated[
        bool, typer.Option("--unclaimed", help="Remove the entries that no model claims.")
    ] = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
) -> None:
    """On a worker: remove leftovers and, if asked, models by age or down to a size."""
    folder = worker_folder()
    size = None if max_size is None else parse_budget(max_size, what="--max-size")
    age = None if older_than is None else parse_age(older_than)
    removal = folder.plan_removal(max_size=size, older_than=age, with_unclaimed=with_unclaimed)
    if not dry_run:
        folder.sweep()
    _remove(folder, removal, dry_run=dry_run, json=json)
    if size is not None and removal.left > size:
        tell(
            f"warning: {format_size(removal.left)} is left, which is being seeded or is unclaimed. "
            "--unclaimed removes the latter."
        )


def verify(
    source: OptionalSource = None,
    repair: Annotated[bool, typer.Option("--repair", help="Fetch damaged entries again.")] = False,
    with_unclaimed: Annotated[
        bool, typer.Option("--unclaimed", help="Check those too. --repair removes damaged ones.")
    ] = False,
    json: options.Json = False,
) -> None:
    """On a worker: check the entries against the best hashes known. Exits 1 if any fails."""
    folder, results, reason = worker_folder(), [], ""
    for claim in _claims(folder, source):
        damaged, repaired = _damaged(folder, claim), False
        if damaged and repair:
            try:
                _repair(folder, claim, damaged)
                repaired = True
            except Error as error:
                reason = f"{error}\nThe damaged entries were removed, so no run will load them."
        record = folder.record(claim.record.key) or claim.record
        level = claim._replace(record=record).level
        results.append(_result(record.source, claim.size, level, damaged, repaired))
    if with_unclaimed:
        entries = folder.entries()
        names = sorted(unclaimed(entries, folder.claims(entries)))
        damaged = faults(folder, {name: EntryHashes(name, entries[name].size) for name in names})
        folder.remove((), damaged if repair else ())
        size = sum(entries[name].size for name in names)
        results.append(_result(None, size, Level.FIRST_USE, damaged, repair and bool(damaged)))
    if json:
        say_json(results)
    for result in () if json else results:
        state = "repaired" if result["repaired"] else "ok" if result["ok"] else "DAMAGED"
        checked = f'{format_size(result["checked"])} at the level "{result["level"]}"'
        say(f"{result['source'] or '(unclaimed)'}: {state}, {checked}")
        for name in result["damaged"]:
            say(f"  {name}")
    if not results:
        tell(f"No model claims anything in {folder.path}. --unclaimed checks what is there.")
    if not all(result["ok"] for result in results):
        tell(f"error: {reason or 'Entries are damaged or gone. Run this again with --repair.'}")
        raise typer.Exit(1)


def _result(
    source: str | None, size: int, level: Level, damaged: list[str], repaired: bool
) -> dict[str, Any]:
    state = {"damaged": damaged, "repaired": repaired, "ok": repaired or not damaged}
    return {"source": source, "checked": size, "level": level.label, **state}


@contextlib.contextmanager
def _seeded_from(claim: ModelClaim, *, progress: bool) -> Iterator[GgufModel]:
    """A later revision may have the same files and a manifest, so that is tried first."""
    pinned = parse_source(claim.record.source)
    with watched(progress, str(pinned)) as call, contextlib.ExitStack() as stack:
        weights = None
        with contextlib.suppress(Error):
            weights = stack.enter_context(open_weights(pinned.at(""), call))
        if weights is None or weights.key != claim.record.key:
            weights = stack.enter_context(open_weights(pinned, call))
        if weights.key != claim.record.key:
            raise Error(f"{pinned} has changed since it was seeded. Seed it again.")
        yield weights


def _damaged(folder: EntryFolder, claim: ModelClaim) -> list[str]:
    """What was taken at first use is judged again, by whatever its source has to offer now."""
    damaged = faults(folder, claim.expected)
    if not claim.level:
        try:
            with _seeded_from(claim, progress=False) as weights:
                damaged += Seeder(folder, weights).overruled(claim)
        except Error as error:
            tell(f"No better hashes could be looked for: {str(error).splitlines()[0]}")
    return list(dict.fromkeys(damaged))


def _repair(folder: EntryFolder, claim: ModelClaim, names: list[str]) -> None:
    folder.remove((), [claim.record.tensors[name].fnv1a64 for name in names])
    with _seeded_from(claim, progress=True) as weights:
        expected = claim.expected
        Seeder(folder, weights).seed(
            lambda: [tensor for name, tensor in weights.tensors.items() if name in expected]
        )
