"""A call that runs in the background."""

import contextlib
import os
from collections.abc import Callable, Generator
from typing import Any

from preheat._errors import CancelledError, Error
from preheat._system.forks import renewed_in_child
from preheat._system.threads import spawn
from preheat._transfer.work import Progress, Work


class Job:
    """A fetch under way. `wait()` for it or `await` it; either gives its last `Progress`."""

    def __init__(self, work: Work, action: Callable[[], object]) -> None:
        from concurrent.futures import Future

        self._work, self._pid = work, os.getpid()
        self._future: Future[Progress] = Future()
        renewed_in_child(self._future._condition)
        self._future.set_running_or_notify_cancel()
        spawn(lambda: self._run(action), "job")

    def _run(self, action: Callable[[], object]) -> None:
        try:
            try:
                action()
            finally:
                progress = self._work.end()
        except BaseException as error:
            self._settle(self._future.set_exception, error)
        else:
            self._settle(self._future.set_result, progress)

    @staticmethod
    def _settle(setter: Callable[[Any], None], value: object) -> None:
        from concurrent.futures import InvalidStateError

        with contextlib.suppress(InvalidStateError):  # finishing and cancelling race
            setter(value)

    @property
    def progress(self) -> Progress:
        return self._work.progress

    def done(self) -> bool:
        """Whether the job has finished, failed or been cancelled."""
        return self._future.done()

    def cancel(self) -> None:
        """Stop, keeping what has been fetched. `wait()` then raises `CancelledError`."""
        self._work.cancel()
        try:
            self._work.check()
        except CancelledError as error:
            # The job's thread may sit in a connect or a look-up; it ends unseen when that does.
            self._settle(self._future.set_exception, error)

    def wait(self, timeout: float | None = None) -> Progress:
        """Raises the job's error, or `TimeoutError` while it goes on. Ctrl-C cancels it."""
        if self._pid != os.getpid() and not self.done():
            raise Error("A job cannot be carried over a fork. Start it in the child.")
        try:
            return self._future.result(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def __await__(self) -> Generator[Any, None, Progress]:
        return self._wait_async().__await__()

    async def _wait_async(self) -> Progress:
        import asyncio

        try:
            return await asyncio.wrap_future(self._future)
        except asyncio.CancelledError:
            spawn(self.cancel, "cancel")  # it waits for writes in progress: not on the loop
            raise
