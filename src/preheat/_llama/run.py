"""The main host's side: a stub, the relay, and the user's program between them."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from preheat._errors import warn
from preheat._llama import protocol, workers
from preheat._llama.delivery import TensorDelivery
from preheat._llama.hashes import ModelHashes
from preheat._llama.options import VARIABLES
from preheat._llama.plan import RunPlan, misplaced
from preheat._llama.program import UserProgram
from preheat._llama.relay import RpcRelay
from preheat._llama.stub import Stub, choose_folder
from preheat._llama.workers import WorkerError, WorkerInfo
from preheat._system.threads import parallel
from preheat._transfer import watched

# With one of these the program prints something and ends, without loading a model.
_NO_MODEL = frozenset({"-h", "--help", "--usage", "--version", "--list-devices", "--license"})


def survey(addresses: Sequence[str], *, dry_run: bool = False) -> list[WorkerInfo | None]:
    """Each worker. In a dry run, None stands for one that does not answer."""

    def probe(address: str) -> WorkerInfo | WorkerError:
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
        elif not worker.hello.has_cache:
            warn(
                f"The worker {worker.address} has no cache, so its whole share is sent on every "
                "load. Start it again with -c: `ggml-rpc-server -c ...`"
            )
        elif worker.hello.version != protocol.VERSION:
            warn(
                f"The worker {worker.address} may number ggml's operations otherwise than protocol "
                f"{'.'.join(map(str, protocol.VERSION))} does, so it cannot compute checksums, and "
                "its share is read back on every load."
            )
    return [None if isinstance(worker, WorkerError) else worker for worker in found]


def without_placement(environ: Mapping[str, str]) -> dict[str, str]:
    """The program gets these as arguments instead."""
    return {name: value for name, value in environ.items() if name not in VARIABLES}


def _with_alias(environ: Mapping[str, str], plan: RunPlan, stub: Path) -> Mapping[str, str]:
    """llama-server's API would name the model by the stub's path, which is new in every run."""
    if plan.options.has_alias:
        return environ
    return {"LLAMA_ARG_ALIAS": stub.name.replace(",", "_"), **environ}


def run(
    make_plan: Callable[[], RunPlan],
    hashes: ModelHashes,
    environ: Mapping[str, str],
    *,
    say: Callable[[str], object],
    verify: bool,
    quiet: bool,
) -> int:
    """The program's exit status."""
    weights, delivery = hashes.weights, TensorDelivery(hashes, say)
    folder = choose_folder([weights.opened.core.settings.path, Path(tempfile.gettempdir())])

    def prepare() -> tuple[RunPlan, Stub]:
        stack.close()  # the stub of an attempt whose file failed its hash
        plan = make_plan()
        stub = stack.enter_context(contextlib.closing(Stub(weights, plan.stubbed)))
        with watched(not quiet, weights.source) as call:
            unproven = stub.fill(folder, call)
        if _NO_MODEL.isdisjoint(plan.options.command):
            with watched(not quiet, "The workers' shares") as call:
                delivery.prepare(plan, call, verify=verify)
        hashes.check_copies(unproven)
        return plan, stub

    with contextlib.ExitStack() as stack:
        plan, stub = weights.restarting(prepare)
        if plan.options.fit:
            warn("--fit would move tensors after their places were fixed, so it is turned off.")
        delivery.due = plan.due
        # From here on signals go to the program, so the stub's names are always removed.
        program = stack.enter_context(UserProgram())
        path = stack.enter_context(stub.named())
        relay = stack.enter_context(RpcRelay(plan, stub, path, delivery, program))
        status = program.run(plan.command(str(path), relay.ports), _with_alias(environ, plan, path))
    hashes.save()
    if relay.error is not None:
        raise relay.error
    if not program.signalled and _NO_MODEL.isdisjoint(plan.options.command):
        if status and relay.ungreeted:
            say(f"The program did not connect to {min(relay.ungreeted)}, so it was given no model.")
        elif delivery.due and not status and not relay.ungreeted:
            raise misplaced(delivery.due, "Whatever it printed is wrong.")
    return status
