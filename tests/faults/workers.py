"""Processes that start in milliseconds, as forks of one that has imported `acts` and no more."""

import atexit
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
import traceback
import warnings

import preheat
from tests.faults import acts
from tests.support.preheat_server import PreheatServer

HANG = 150  # seconds for one call: well past the minute for which a failing origin is retried

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.faults.warm"])
_reaping = threading.RLock()  # of two threads that read one exit status, the second gets 255


class Failure(Exception):
    """A call has raised a `preheat.Error`, or its process was killed."""

    def __init__(self, name, message=""):
        super().__init__(name, message)
        self.name, self.message = name, message

    def __str__(self):
        return f"{self.name}: {self.message}"


class Worker:
    """Makes the calls that it is sent, in turn. It has the methods of a `Popen` too."""

    def __init__(self, log, env=None):
        self.log = log
        self._pipe, theirs = _forks.Pipe()
        env = {name: str(value) for name, value in (env or os.environ).items()}
        self._process = _forks.Process(target=_work, args=(theirs, log, env), daemon=True)
        log.touch()
        with _reaping, theirs:
            self._process.start()
        self.pid = self._process.pid

    def __call__(self, function, *arguments, **options):
        self.begin(function, *arguments, **options)
        return self.result()

    def begin(self, function, *arguments, **options):
        self._call = function, arguments, options
        try:
            self._pipe.send(self._call)
        except ConnectionError:
            self.wait()

    def is_done(self, seconds):
        return self._pipe.poll(seconds)

    def result(self):
        """Anything but a result or a `Failure` is a fault."""
        if not self.is_done(HANG):
            os.kill(self.pid, signal.SIGUSR1)  # prints each thread's stack
            time.sleep(1)
            raise AssertionError(f"{self._call!r:.500} hangs:\n{self.log.read_text()}")
        try:
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            status = self.wait()
            assert status == -signal.SIGKILL, f"exit {status}\n{self.log.read_text()}"
            raise Failure("killed") from None
        if error:
            assert error[0], f"{self._call!r:.500}\n{error[1]}"
            raise Failure(*error)
        return result

    def poll(self):
        with _reaping:
            return self._process.exitcode

    def wait(self, timeout=HANG):
        assert multiprocessing.connection.wait([self._process.sentinel], timeout), "it lives on"
        return self.poll()

    def terminate(self):
        with _reaping:
            self._process.terminate()

    def kill(self):
        with _reaping:
            self._process.kill()

    def close(self):
        self.kill()
        self.wait()
        self._pipe.close()


def _work(pipe, log, env):
    os.environ.clear()
    os.environ.update(env)
    with open(log, "ab") as file:
        for fd in (1, 2):
            os.dup2(file.fileno(), fd)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    warnings.simplefilter("ignore", preheat.PreheatWarning)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        function, arguments, options = pipe.recv()
        try:
            reply = function(*arguments, **options), None
        except preheat.Error as error:
            reply = None, (type(error).__name__, str(error))
        except Exception:
            reply = None, ("", traceback.format_exc())
        except SystemExit:
            atexit._run_exitfuncs()  # which multiprocessing leaves out
            raise
        pipe.send(reply)
        del reply


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


class ForkedServer(PreheatServer):
    """Its process is a `Worker`, which is first passed to `prepare`."""

    def __init__(self, folder, *flags, prepare, **options):
        self.prepare, self.process = prepare, None
        super().__init__(folder, *flags, **options)

    def start(self, *, wait=True):
        log = self.folder / "output.log"
        if self.process:
            self.process.close()
            assert "Traceback" not in self.log, self.log
        log.write_bytes(b"")
        self.process = Worker(log, self.env)
        self.prepare(self.process)
        self.process.begin(acts.command, "serve", "--port", self.port, *self.flags)
        if wait:
            self.ready()

    def close(self):
        self.kill()
        self.process.close()
