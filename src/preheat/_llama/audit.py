"""What a script made of the command, read from the running program before it loads anything.

The relay holds back a worker's first computation, but a program that keeps every layer on the main
host never asks for one. It does greet its workers while it reads its arguments, and this runs then.
"""

import contextlib
import os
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
    for words, environ in _holding(str(stub), _suspects(pid, plan.command(str(stub), ports))):
        at = words.index(str(stub))
        # What cannot be worked out is left to the relay.
        with contextlib.suppress(UsageError):
            real = options.read([*words[: at - 1], *words[at + 1 :]], environ)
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


def _suspects(pid: int | None, command: Sequence[str]) -> list[Path]:
    """Every process, unless the one that was started is llama.cpp's own, and as it was started."""
    own = _PROCESSES / str(pid)
    with contextlib.suppress(OSError):
        if options.is_llama(command[0]) and _words(own / "cmdline") == command:
            return [own]
    return list(_PROCESSES.glob("[0-9]*"))


def _holding(word: str, processes: Sequence[Path]) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The arguments and the environment of each that has this argument."""
    for process in processes:
        words: list[str] = []
        pairs: list[str] = []
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if word in (words := _words(process / "cmdline")):
                pairs = _words(process / "environ")
        if word in words[1:]:
            yield words, dict(pair.partition("=")[::2] for pair in pairs)


def _words(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")[:-1]
