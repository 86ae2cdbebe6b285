"""The main host's side: a stub, the relay, and the user's program between them."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from preheat._errors import IntegrityError, warn
from preheat._llama import audit, workers
from preheat._llama.delivery import Load
from preheat._llama.hashes import Hashes
from preheat._llama.options import VARIABLES
from preheat._llama.plan import Plan
from preheat._llama.program import Program
from preheat._llama.protocol import TESTED
from preheat._llama.relay import Relay, misplaced
from preheat._llama.stub import Stub, choose_folder
from preheat._llama.weights import Weights
from preheat._llama.workers import Worker, WorkerError
from preheat._system.threads import parallel
from preheat._transfer import watched

# With one of these the program prints something and ends, without loading a model.
_NO_MODEL = frozenset({"-h", "--help", "--usage", "--version", "--list-devices", "--license"})


def survey(addresses: Sequence[str], *, dry_run: bool = False) -> list[Worker | None]:
    """Each worker. In a dry run, None stands for one that does not answer."""

    def probe(address: str) -> Worker | WorkerError:
        try:
            return workers.probe(address)
        except WorkerError as error:
            if dry_run:
                return error
            raise

    found = parallel(probe, addresses, len(addresses))
    for worker in found:
        if isinstance(worker, WorkerError):
            warn(f"{str(worker).splitlines()[0]} Taking it to have one device.")
        elif not worker.hello.tested:
            tested = ", ".join(f"{major}.{minor}" for major, minor in TESTED)
            warn(
                f"The worker {worker.address} speaks version "
                f"{'.'.join(map(str, worker.hello.version))} of llama.cpp's RPC protocol, and "
                f"Preheat was tested with {tested}. So the program gets the whole file, and talks "
                "to the workers directly."
            )
        elif not worker.hello.has_cache:
            warn(
                f"The worker {worker.address} has no cache, so its whole share is sent on every "
                "load. Start it again with -c: `ggml-rpc-server -c ...`"
            )
    return [None if isinstance(worker, WorkerError) else worker for worker in found]


def without_placement(environ: Mapping[str, str]) -> dict[str, str]:
    """The program gets these as arguments instead."""
    return {name: value for name, value in environ.items() if name not in VARIABLES}


def _with_alias(environ: Mapping[str, str], plan: Plan, stub: Path) -> Mapping[str, str]:
    """llama-server's API would name the model by the stub's path, which is new in every run."""
    if plan.options.has_alias:
        return environ
    return {"LLAMA_ARG_ALIAS": stub.name.replace(",", "_"), **environ}


def run_whole(
    weights: Weights, command: Sequence[str], environ: Mapping[str, str], *, quiet: bool
) -> int:
    """Run the command as it is, on the model's own files."""
    with watched(not quiet, weights.source) as work:
        path = weights.pull(work)
    with Program() as program:
        return program.run([*command, "--model", str(path)], environ)


def run(
    plan: Plan,
    hashes: Hashes,
    environ: Mapping[str, str],
    *,
    say: Callable[[str], object],
    verify: bool,
    quiet: bool,
) -> int:
    """The program's exit status."""
    weights, stubbed = plan.weights, plan.stubbed
    if plan.options.fit:
        warn("--fit would move tensors after their places were fixed, so it is turned off.")
    folder = choose_folder([weights.opened.home.settings.path, Path(tempfile.gettempdir())])
    load = Load(weights, hashes, plan.due, say, verify)
    with contextlib.ExitStack() as stack:
        stub = stack.enter_context(Stub(weights, stubbed))
        with watched(not quiet, weights.source) as work:
            stub.fill(folder, work)
        # From here on signals go to the program, so the stub's names are always removed.
        program = stack.enter_context(Program())
        path = stack.enter_context(stub.named())
        stack.callback(audit.kill_stragglers, path)

        def stop() -> None:
            stub.spoil()
            audit.kill_stragglers(path)
            program.kill()

        relay = Relay(
            plan.workers,
            stub,
            load,
            audit=lambda ports: audit.check(plan, path, ports, program.pid),
            failed=stop,
        )
        stack.enter_context(relay)
        status = program.run(plan.command(str(path), relay.ports), _with_alias(environ, plan, path))
    if isinstance(relay.error, IntegrityError):
        hashes.refute()
    hashes.save()
    if relay.error is not None:
        raise relay.error
    was_asked = program.signalled or _NO_MODEL.intersection(plan.options.command)
    if relay.greeted and load.due and not status and not was_asked:
        raise misplaced(load.due, "Whatever it printed is wrong.")
    return status
