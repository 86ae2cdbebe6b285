"""`preheat export`, `import`, `hash` and `split`."""

import os
from typing import Annotated

import typer

from preheat._cache import OpenedModel, core_of
from preheat._cli import options
from preheat._cli.output import counted, say, say_json, say_path
from preheat._errors import UsageError
from preheat._formats.pulling import FileFilter
from preheat._origins import parse_destination, parse_source
from preheat._transfer import watched
from preheat._units import format_size, printable, shown

Force = Annotated[bool, typer.Option("--force", help="Replace files that are there already.")]


def _listed(sizes: dict[str, int]) -> list[dict[str, object]]:
    """`files` has this shape in every command."""
    return [{"path": path, "size": size} for path, size in sorted(sizes.items())]


def export(
    source: options.Source,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A folder, or one weights file.")],
    layers: options.Layers = None,
    stage: options.Stage = None,
    names: options.Names = None,
    stack: options.Stack = None,
    all_: options.All = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    link: Annotated[
        bool, typer.Option("--link", help="Make read-only hard links into the cache, not copies.")
    ] = False,
    force: Force = False,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Write a model's own files to a folder, or a selection of it as safetensors."""
    from preheat._cache.files.drafts import copying
    from preheat._cache.files.export import export

    selection, parsed = options.selection(layers, stage, names, stack), parse_source(source)
    wanted = FileFilter.of(all_, include, exclude)
    wanted.check(selection)

    def write(opened: OpenedModel) -> dict[str, object]:
        path = export(opened, dest, selection, wanted, call, link=link, force=force)
        return {"source": str(opened.source), "path": path}

    with watched(not quiet, str(parsed)) as call:
        result = copying(core_of(), parsed, call, write)
    if json:
        say_json(result | {"fetched": call.progress.fetched})
    else:
        say_path(result["path"])


def import_(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A model's folder, or one file.")],
    source: Annotated[
        str, typer.Option("--as", metavar="SOURCE", help="Where it came from: hf://org/name.")
    ],
    all_: options.All = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Copy files into the cache, so that their source loads with no network."""
    from preheat._cache.files.importing import import_files

    wanted = FileFilter.of(all_, include, exclude)
    with watched(not quiet, path) as call:
        opened = import_files(core_of(), path, parse_source(source), call, wanted)
    sizes = {path: opened.content.files[path].size for path in opened.record.paths}
    size = sum(sizes.values())
    if json:
        say_json({"source": str(opened.source), "files": _listed(sizes), "size": size})
    else:
        say(f"{opened.source}: {counted(len(sizes), 'file')}, {format_size(size)}")


def hash_(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A file, a folder or a bucket prefix.")
    ],
    dest: Annotated[
        str | None,
        typer.Argument(
            metavar="[DEST]", help="With --embed: the copy, or its folder [NAME.hashed.gguf]."
        ),
    ] = None,
    embed: Annotated[
        bool, typer.Option("--embed", help="Write the hashes into a copy of a GGUF instead.")
    ] = False,
    list_: Annotated[
        bool, typer.Option("--list", help="Only print each tensor's hashes, as llama-gguf-hash.")
    ] = False,
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="With --list: only xxh64, sha1 or sha256."),
    ] = None,
    force: Force = False,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Write a manifest of hashes beside each weights file, which every load then checks."""
    from preheat._cache.files.digests import KINDS
    from preheat._cache.files.hashing import WeightsHasher

    if embed and list_:
        raise UsageError("Give --embed or --list, not both.")
    if dest is not None and not embed:
        raise UsageError("Give one file or folder to hash. Only --embed takes a second path.")
    if kind and not list_:
        raise UsageError("--kind goes with --list.")
    if odd := {name.lower() for name in kind or ()} - set(KINDS):
        raise UsageError(f"There is no hash {shown(min(odd))}. Choose from {', '.join(KINDS)}.")
    parsed = parse_source(path)
    with watched(not quiet, str(parsed)) as call:
        weights = WeightsHasher(core_of().settings, parsed, call)
        if list_:
            kinds = [name for name in KINDS if not kind or name in map(str.lower, kind)]
            # llama-gguf-hash --check finds a line by the file's name as it was typed.
            is_typed = len(weights.layouts) == 1 and os.path.isfile(path)
            listed = [
                (path if is_typed else weights.where(it.layout), it.tensors, it.total)
                for it in weights.tensor_hashes(kinds)
            ]
        else:
            results = weights.embed(dest, force=force) if embed else weights.write_manifests()
    if list_ and json:
        say_json([{"file": f, "tensors": tensors, "total": total} for f, tensors, total in listed])
    elif list_:
        for file, tensors, total in listed:
            for name, hashes in (*((f"{file}:{n}", h) for n, h in tensors.items()), (file, total)):
                for which, value in hashes.items():
                    say(f"{which:8}  {value}  {printable(name)}")
    elif json:
        say_json(
            [
                {"file": file, "written": written, "sha256": manifest.sha256 or None}
                for file, written, manifest in results
            ]
        )
    else:
        for result in results:
            say_path(result.written)


def split(
    source: options.Source,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A folder or a bucket prefix.")],
    force: Force = False,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Write a model with a layer a file, and print the source that loads it."""
    from preheat._cache.files.drafts import copying
    from preheat._cache.files.split import split

    parsed, place = parse_source(source), parse_destination(dest)
    with watched(not quiet, str(parsed)) as call:
        result = copying(core_of(), parsed, call, lambda it: split(it, place, call, force=force))
    if json:
        say_json({"source": result.source, "layers": result.layers, "files": _listed(result.sizes)})
    else:
        say_path(result.source)
