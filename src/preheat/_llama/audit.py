"""What a script made of the command, read from the running program before it loads anything.

Only Linux shows that. The relay holds back a worker's first computation, but a program that keeps
every layer on the main host never asks for one. It does greet its workers while it reads its
arguments, and `check` runs then.
"""

import contextlib
import itertools
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from preheat._errors import UsageError
from preheat._llama import options
from preheat._llama.plan import Plan
from preheat._llama.relay import PlacementError, misplaced
from preheat._units import shown

_PROCESSES = Path("/proc")


def check(plan: Plan, stub: Path, ports: Mapping[str, str], pid: int | None) -> None:
    """Raise if the program's real options would take a stubbed tensor past the relay."""
    relayed = {ports[worker]: free for worker, free in plan.workers.items()}
    for process, words in _given(stub, _suspects(pid, plan.command(str(stub), ports))):
        environ = dict(pair.partition("=")[::2] for pair in _words(process / "environ"))
        # What cannot be worked out is left to the relay.
        with contextlib.suppress(UsageError):
            real = options.read(words, environ)
            if others := set(",".join(real.rpc).split(",")) - relayed.keys() - {""}:
                raise PlacementError(
                    f"A script gives llama.cpp the worker {shown(min(others))} directly, and a "
                    "stub must not reach it that way. It was stopped before it loaded anything.\n"
                    "Give every worker with Preheat's --rpc."
                )
            real.first_argument = 0  # so that no program is asked for its devices
            remote = Plan.make(plan.weights, real, relayed, environ).placement.remote
            if left := plan.due - remote.keys():
                raise misplaced(left, "It was stopped before it loaded anything.")


def kill_stragglers(stub: Path) -> None:
    """A script's llama.cpp outlives the script, and carries on alone if a worker hangs up early."""
    for process, _ in _given(stub, _everyone()):
        with contextlib.suppress(OSError):
            os.kill(int(process.name), signal.SIGKILL)


def _everyone() -> list[Path]:
    return list(_PROCESSES.glob("[0-9]*"))


def _suspects(pid: int | None, command: Sequence[str]) -> list[Path]:
    """Every process, unless the one that was started is llama.cpp's own, and as it was started."""
    own = _PROCESSES / str(pid)
    is_plain = options.is_llama(command[0]) and _words(own / "cmdline") == command
    return [own] if is_plain else _everyone()


def _given(stub: Path, processes: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Each process that has this stub as its model, and its other arguments."""
    for process in processes:
        words = _words(process / "cmdline")
        for at, pair in enumerate(itertools.pairwise(words)):
            if pair in (("--model", str(stub)), ("-m", str(stub))):
                yield process, [*words[:at], *words[at + 2 :]]


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split("\0")[:-1]
    except OSError:  # it has ended, or is another user's
        return []
