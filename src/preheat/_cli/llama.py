"""`preheat llama`: its group of commands, and the two that put a model on workers."""

import functools
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from preheat._cache.settings import parse_budget
from preheat._cli import llama_folder, options
from preheat._cli.llama_folder import open_weights, worker_folder
from preheat._cli.output import counted, say, say_json, say_table, tell
from preheat._errors import UsageError
from preheat._llama import options as llama_options
from preheat._llama import program, records, workers
from preheat._llama import run as running
from preheat._llama.hashes import ModelHashes, read_file
from preheat._llama.options import LlamaOptions
from preheat._llama.plan import RunPlan, share_of
from preheat._llama.seed import Seeder
from preheat._origins import parse_source
from preheat._selection import Selection
from preheat._system import disk
from preheat._transfer import CallContext, watched
from preheat._units import format_ranges, format_size, shown

app = typer.Typer(
    help="Run llama.cpp on RPC workers without the model on the main host.", no_args_is_help=True
)

Split = Annotated[
    str | None,
    typer.Option(metavar="N,N", help="Each device's proportion of the layers, as in llama.cpp."),
]


def _read_options(words: list[str], split: str | None, *, program: bool) -> LlamaOptions:
    read = llama_options.read(words, os.environ, program=program)
    if split is not None:
        read.apply("TENSOR_SPLIT", split, "--tensor-split")
    return read


@app.command(short_help="On the main host: run a llama.cpp program")
def run(
    source: options.Source,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- PROGRAM [ARGS]...", help="llama-server, say, without -m."),
    ] = None,
    rpc: Annotated[str | None, typer.Option(metavar="HOST:PORT,...", help="The workers.")] = None,
    tensor_split: Split = None,
    hashes: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A file from `seed --write-hashes`. May be repeated."),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every tensor back, and check the whole file.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the placement and each worker's seed command.")
    ] = False,
    quiet: options.Quiet = False,
    json: Annotated[bool, typer.Option("--json", help="With --dry-run, print JSON.")] = False,
) -> None:
    """On the main host: run a llama.cpp program, fetching only the tensors that stay here."""
    parsed, command = parse_source(source), command or []
    if not command and not dry_run:
        raise UsageError("Give the program after `--`: ... --rpc HOST:PORT -- llama-server -c 4096")
    if json and not dry_run:
        raise UsageError("--json goes with --dry-run. In a run, the output is the program's.")
    has_program = bool(command) and not (dry_run and command[0].startswith("-"))
    read = _read_options(command, tensor_split, program=has_program)
    addresses = _addresses(rpc, read)
    if has_program:
        program.require(command)
    found = running.survey(addresses, dry_run=dry_run)
    with open_weights(parsed, CallContext()) as weights:
        # Free memory means something only if every worker has told its own.
        told = all(worker and worker.free for worker in found)
        memory = {
            address: [free * told for free in worker.free] if worker and worker.free else [0]
            for address, worker in zip(addresses, found, strict=True)
        }
        environ = running.without_placement(os.environ)
        plan = functools.partial(RunPlan.make, weights, read, memory, environ)
        if dry_run:
            return say_json(_described(plan())) if json else _say_plan(plan())
        known = ModelHashes(weights, [read_file(path, weights) for path in hashes or ()])
        report = (lambda text: None) if quiet else (lambda text: tell(f"preheat: {text}"))
        raise typer.Exit(running.run(plan, known, environ, say=report, verify=verify, quiet=quiet))


def _addresses(rpc: str | None, read: LlamaOptions) -> list[str]:
    own = ",".join(read.rpc)
    if not rpc and not own:
        raise UsageError("Give the workers: --rpc 10.0.0.1:50052,10.0.0.2:50052")
    addresses = workers.parse_addresses(rpc or own)
    if own and workers.parse_addresses(own) != addresses:
        raise UsageError(
            f"--rpc is {rpc}, but the program's own --rpc or LLAMA_ARG_RPC is {own}. Give one."
        )
    return addresses


def _described(plan: RunPlan) -> dict[str, Any]:
    placed, tensors = plan.placement, plan.weights.tensors

    def host(worker: str | None) -> dict[str, Any]:
        names = sorted(placed.local) if worker is None else placed.share(worker)
        *layers, output = ((device and device.worker) == worker for device in placed.layers)
        return {
            "layers": [layer for layer, is_here in enumerate(layers) if is_here],
            "output": output,
            "tensors": names,
            "size": sum(tensors[name].size for name in names),
        }

    return {
        "source": plan.weights.source,
        "devices": [device.name for device in plan.devices],
        "tensor_split": plan.split,
        "main": host(None),
        "workers": [
            {"address": worker, **host(worker), "seed": plan.seed_command(worker)}
            for worker in plan.workers
        ],
    }


def _say_plan(plan: RunPlan) -> None:
    described = _described(plan)
    rows = []
    for host in [described["main"], *described["workers"]]:
        layers = [format_ranges(host["layers"])] if host["layers"] else []
        layers += ["output"] if host["output"] else []
        size, count = format_size(host["size"]), len(host["tensors"])
        rows.append((host.get("address", "main host"), ", ".join(layers) or "none", count, size))
    say_table(("HOST", "LAYERS", "TENSORS", "SIZE"), rows, right="TENSORS SIZE")
    for worker in described["workers"]:
        if worker["seed"]:
            say(f"\n# On {worker['address']}\n{worker['seed']}")
    if len(plan.devices) > 1 and not any(plan.options.split or ()):
        tell(
            "\nThis split follows free memory, which may change. To keep it, run with "
            f"--tensor-split {plan.split_text}"
        )


@app.command(short_help="On a worker: fetch its share into llama.cpp's cache")
def seed(
    source: options.Source,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGS]...", help="llama.cpp's -ngl, -ot, --cpu-moe and so on."),
    ] = None,
    layers: options.Layers = None,
    stage: Annotated[
        str | None,
        typer.Option(metavar="R/N", help="One of N equal workers (0/4), or 8:12 with any output."),
    ] = None,
    tensor_split: Split = None,
    place: Annotated[
        str | None,
        typer.Option(metavar="I[,I]", help="This worker's devices in the split, from zero."),
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="This worker, as -ot names it.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Remove other models to stay within this."),
    ] = None,
    ram: Annotated[bool, typer.Option("--ram", help="Read it into the page cache too.")] = False,
    write_hashes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the hashes, for `run --hashes`.")
    ] = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """On a worker: fetch its share into llama.cpp's cache. By default, that is every layer."""
    parsed, selection = parse_source(source), Selection.of(layers=layers, stage=stage)
    read = _read_options(arguments or [], tensor_split, program=False)
    places = _places(place, selection, tensor_split)
    limit = None if max_size is None else parse_budget(max_size, what="--max-size")
    if read.command and not any(word.startswith("-") for word in arguments or ()):
        raise UsageError(f"Seed takes one source, and {shown(read.command[0])} is a second.")
    if write_hashes is not None:
        records.to_replace(write_hashes)
    folder = worker_folder()
    with watched(not quiet, str(parsed)) as call, open_weights(parsed, call) as weights:
        choose = functools.partial(share_of, weights, selection, read, places, address)
        done = Seeder(folder, weights).seed(choose, limit, ram)
    count, size = len(done.share), sum(tensor.size for tensor in done.share)
    if write_hashes is not None:
        record = done.record.merged(records.to_replace(write_hashes))
        disk.replace(write_hashes, records.encode(record))
    removed = [claim.record.source for claim in done.evicted]
    if json:
        sizes = {"tensors": count, "size": size, "written": done.written}
        return say_json(
            {"source": weights.source, "path": folder.path, **sizes, "removed": removed}
        )
    for model in removed:
        say(f"Removed {model}")
    say(
        f"{weights.source}: {counted(count, 'tensor')}, {format_size(size)} "
        f"({format_size(done.written)} written) in {folder.path}"
    )


def _places(place: str | None, selection: Selection, split: str | None) -> list[int]:
    if not selection.is_all and (place is not None or split is not None):
        raise UsageError("Give one of --layers, --stage, and --tensor-split with --place.")
    if place is None:
        if split is not None:
            raise UsageError("Say which place in the split this worker has: --place 0")
        return []
    parts = [part.strip() for part in place.split(",")]
    if not all(part.isascii() and part.isdigit() and len(part) < 4 for part in parts):
        raise UsageError(f"Cannot use --place {shown(place)}. Give numbers from zero: 0, or 2,3.")
    return [int(part) for part in parts]


app.command(short_help="On a worker: list the models in that cache")(llama_folder.ls)
app.command(short_help="On a worker: remove a model")(llama_folder.rm)
app.command(short_help="On a worker: remove leftovers, or models by age or size")(
    llama_folder.prune
)
app.command(short_help="On a worker: check the entries against their hashes")(llama_folder.verify)
