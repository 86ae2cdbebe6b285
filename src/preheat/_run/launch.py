"""Starting the endpoint beside a program, and ending it with the last process that uses it.

This process *becomes* the program, so its signals, terminal and exit status need no passing on.
"""

import contextlib
import os
import re
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from preheat._cache.settings import Settings
from preheat._errors import UsageError
from preheat._origins import hub_settings
from preheat._system import disk
from preheat._system.settings import setting

if TYPE_CHECKING:
    from preheat._run.certificate import RunCertificate

_HOST = "127.0.0.1"
_BACKLOG = 1024
_POLL = 0.05
_BETWEEN_LOOKS = 0.01  # one look can miss a process that is amid its fork or exec
# A scheduler signals every process of a job, and the program may want the hub while it winds up.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SCHEDULERS = ("sbatch", "srun", "qsub", "qrsh", "bsub", "condor_submit")
_RLIMIT_LOCKS = 10  # Linux hands it down to every descendant, and has not enforced it since 2.4


def launch(command: Sequence[str], settings: Settings, *, tls: bool, quiet: bool) -> NoReturn:
    """Raises `OSError` if the program cannot be run."""
    if not hub_settings.endpoint_root():
        raise UsageError("HF_ENDPOINT is not a valid URL. Write it as https://host[:port].")
    if (name := os.path.basename(command[0])) in _SCHEDULERS:
        raise UsageError(
            f"{name} starts its job later or elsewhere, where this run cannot be reached. Put "
            f"`preheat run --` before the program itself: in the job's script, or after {name}."
        )
    certificate = None
    if tls:
        from preheat._run.certificate import RunCertificate

        certificate = RunCertificate(_HOST)
    # It listens from now on, so the program starts while the endpoint is still importing.
    with socket.create_server((_HOST, 0), backlog=_BACKLOG) as listener:
        port, program = listener.getsockname()[1], os.getpid()
        url = f"{'https' if tls else 'http'}://{_HOST}:{port}"
        if not (between := os.fork()):
            _serve_apart(listener, url, certificate, program, settings, quiet)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(between, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which would be inherited
        signal.signal(number, signal.SIG_DFL)
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(_RLIMIT_LOCKS, (_mark(port), resource.RLIM_INFINITY))
    environment = _environment(url) | (certificate.environment if certificate else {})
    os.execvpe(command[0], list(command), environment)


def _mark(port: int) -> int:
    """The program's `_RLIMIT_LOCKS`. A process may overwrite its environment, but keeps this."""
    return (1 << 30) + port


def _environment(url: str) -> dict[str, str]:
    hub = hub_settings.endpoint()
    added = {"HF_ENDPOINT": url, hub_settings.RUN_SETTING: f"{url} {hub}"}
    # llama.cpp's own, unless it names some other hub.
    if setting("MODEL_ENDPOINT").rstrip("/") in ("", hub.rstrip("/"), setting("HF_ENDPOINT")):
        added["MODEL_ENDPOINT"] = f"{url}/"
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        for names in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
            given = setting(*names)
            added[names[0]] = given if given == "*" else f"{given},{_HOST}".lstrip(",")
    return {**os.environ, **added}


def _serve_apart(
    listener: socket.socket,
    url: str,
    certificate: "RunCertificate | None",
    program: int,
    settings: Settings,
    quiet: bool,
) -> None:
    """In a session of its own, and as no child of the program's, which may wait for all of them."""
    try:
        os.setsid()
        for number in _IGNORED:
            signal.signal(number, signal.SIG_IGN)
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            os.dup2(nothing, fd)
        os.closerange(3, listener.fileno())  # whoever waits for one to close waits for the program
        os.closerange(listener.fileno() + 1, disk.descriptor_limit())
        watch = _ProgramWatch(program)
        if not os.fork():
            from preheat._run.endpoint import Endpoint

            tls = certificate.context if certificate else None
            with (
                certificate or contextlib.nullcontext(),
                Endpoint(listener, url, tls, program, settings, quiet=quiet) as endpoint,
            ):
                watch.wait()
                while (heir := _process_using(listener.getsockname()[1])) is not None:
                    endpoint.progress.hide()
                    os.dup2(nothing, 2)  # a reader of the program's output waits for its end
                    heir.wait()
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.flush()
        os._exit(0)


def _process_using(port: int) -> "_ProgramWatch | None":
    """One of this account's that descends from the program, or was handed its environment."""
    import psutil

    named = re.compile(rf"//{re.escape(_HOST)}:{port}(?![0-9])")

    def may_use(process: psutil.Process) -> bool:
        if process.uids().effective != os.geteuid() or process.status() == psutil.STATUS_ZOMBIE:
            return False
        is_marked = sys.platform == "linux" and process.rlimit(_RLIMIT_LOCKS)[0] == _mark(port)
        return is_marked or any(map(named.search, process.environ().values()))

    for pause in (0, _BETWEEN_LOOKS, _BETWEEN_LOOKS):
        time.sleep(pause)
        for pid in set(psutil.pids()) - {os.getpid()}:
            with contextlib.suppress(psutil.Error, OSError):
                if may_use(psutil.Process(pid)):
                    return _ProgramWatch(pid)
    return None


class _ProgramWatch:
    """Tells when a process has ended, however it did. Make it while that is known to live."""

    def __init__(self, pid: int) -> None:
        try:
            self._fd: int | None = os.pidfd_open(pid)
        except (AttributeError, OSError):  # macOS, or an old or sandboxed Linux
            import psutil

            self._fd, self._process = None, psutil.Process(pid)

    def wait(self) -> None:
        if self._fd is not None:
            ended = select.poll()  # the endpoint may have too many files open for `select`
            ended.register(self._fd, select.POLLIN)
            ended.poll()
            os.close(self._fd)
            return
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            while self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL)
