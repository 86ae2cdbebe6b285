"""A reply that comes through obstore, for objects that no URL can read."""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from preheat._errors import Error, TransientError

# Chunks read ahead: one being copied while the next arrives.
_AHEAD = 2


class StreamReply:
    """obstore's wait cannot be interrupted, so a thread of its own does the waiting."""

    sized = True

    def __init__(
        self,
        chunks: Iterator[bytes],
        start: int,
        end: int,
        what: str,
        explain: Callable[[Exception], Error],
    ) -> None:
        self.start, self.end = start, end
        self._left = end - start
        self._what = what
        self._rest = memoryview(b"")
        self._ready: deque[bytes | Error] = deque()
        self._changed = threading.Condition()
        self._stopped = False
        threading.Thread(target=self._pump, args=(chunks, explain), daemon=True).start()

    def readinto(self, buffer: memoryview) -> int:
        if not self._left:
            return 0
        with self._changed:
            self._changed.wait_for(lambda: self._rest or self._ready or self._stopped)
            if self._stopped:
                raise TransientError(f"The read of {self._what} was stopped.")
            if not self._rest:
                if isinstance(chunk := self._ready[0], Error):
                    raise chunk
                self._rest = memoryview(chunk)
                self._ready.popleft()
                self._changed.notify_all()
        count = min(len(buffer), len(self._rest), self._left)
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        self._left -= count
        return count

    def close(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    abort = close

    def _pump(self, chunks: Iterator[bytes], explain: Callable[[Exception], Error]) -> None:
        last: Error = TransientError(f"Cannot read {self._what}: the reply ended early.")
        try:
            for chunk in chunks:
                if len(chunk) and not self._put(chunk):
                    return
        except Exception as error:
            last = explain(error)
        finally:
            self._put(last)

    def _put(self, item: bytes | Error) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) < _AHEAD or self._stopped)
            self._ready.append(item)
            self._changed.notify_all()
            return not self._stopped
