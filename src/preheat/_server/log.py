"""The server's log: one line an event, with no credential, and never a wait for its reader."""

import contextlib
import json
import logging
import os
import queue
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from preheat._errors import PreheatWarning
from preheat._system.threads import spawn
from preheat._units import format_size, printable

INFO, WARNING, ERROR = logging.INFO, logging.WARNING, logging.ERROR

_WAITING = 4096  # lines; more are dropped, and counted
_GAP = ""  # stands among them where the dropping began
_LAST_WRITES = 2.0  # seconds that an exit waits for them
_LONGEST = 2000  # characters of one value
_SHORTEST_TOKEN = 8  # to blank out a shorter one wherever it occurs would spell it out
_BARE = re.compile(r"[!#-<>-\[\]-~]+")
_SECRET = re.compile(
    r"(?<=://)(?<!hf://)[^/\s]*(?=@(?![0-9a-f]{32}))"  # a URL's user and password, not a pin
    r"|(?<=\?)[^\s~]\S*"  # its query, unless that is the `?~` and hash that stand for one
    r"|(?<![\w-])[\w-]{40,}\.[0-9a-f]{32}(?![0-9a-f])"  # a signed link's grant
    r"|hf_[A-Za-z0-9]{30,}"
)
_logger = logging.getLogger("preheat.server")


class Size(int):
    """A count of bytes, which a plain line rounds."""


def log(event: str, level: int = INFO, /, **fields: object) -> None:
    """Any thread may call this. Fields that are None or empty are left out."""
    _logger.log(level, event, extra={"fields": fields})


def log_preload(source: str, state: str, fetched: int, error: str | None, **client: str) -> None:
    fields = {"source": source, "state": state, "fetched": Size(fetched), **client, "error": error}
    log("preload", WARNING if state == "failed" else INFO, **fields)


def client_of(request: web.Request) -> dict[str, str]:
    """The fields that say who asked. All but `client` are that client's own word."""
    agent = request.headers.get("User-Agent", "")
    name = re.search(r"hf_hub(?=/)", agent) or re.search(r"[\w.-]{1,40}", agent, re.ASCII)
    return {
        "client": request.remote or "?",
        "forwarded_for": request.headers.get("X-Forwarded-For", "")[:100],
        "program": name[0] if name else "",
    }


class LineFormatter(logging.Formatter):
    """Makes one line of any record: `key=value` pairs, or a JSON object."""

    def __init__(self, *, as_json: bool, tokens: Sequence[str]) -> None:
        super().__init__()
        self._as_json = as_json
        self._tokens = [token for token in tokens if len(token) >= _SHORTEST_TOKEN]

    def format(self, record: logging.LogRecord) -> str:
        event, given = record.getMessage(), getattr(record, "fields", None)
        if given is None:  # a library's
            event, given = "message", {"logger": record.name, "text": event}
            if record.exc_info:
                given["traceback"] = self.formatException(record.exc_info)
        fields = {
            name: self._cleaned(value) if isinstance(value, str) else value
            for name, value in given.items()
            if value not in (None, "", {})
        }
        when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        when += f".{int(record.msecs):03}Z"
        if self._as_json:
            return json.dumps({"time": when, "level": record.levelname, "event": event, **fields})
        pairs = (f"{name}={_quoted(_plain(value))}" for name, value in fields.items())
        return " ".join([when, record.levelname, event, *pairs])

    def _cleaned(self, text: str) -> str:
        """A long one loses its middle: a message's advice and a traceback's cause come last."""
        for token in self._tokens:
            text = text.replace(token, "***")
        text, half = _SECRET.sub("***", text), _LONGEST // 2
        return text if len(text) <= _LONGEST else f"{text[:half]} ... {text[-half:]}"


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_plain(part)}" for name, part in value.items())
    return format_size(value).replace(" ", "") if isinstance(value, Size) else str(value)


def _quoted(text: str) -> str:
    if _BARE.fullmatch(text):
        return text
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


class BackgroundHandler(logging.Handler):
    """Writes on a thread of its own, and drops lines while that is too far behind.

    The thread holds no lock while it writes, so a pipe that no one reads cannot hold up an exit.
    """

    def __init__(self, descriptor: int, formatter: logging.Formatter) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self._descriptor = descriptor
        self._lines = queue.SimpleQueue[str | None]()
        self._dropped = 0
        self._thread = spawn(self._write, "log")

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _WAITING:
            self._lines.put(self.format(record))
        else:
            self._dropped += 1
            if self._dropped == 1:
                self._lines.put(_GAP)

    def finish(self) -> None:
        self._lines.put(None)
        self._thread.join(_LAST_WRITES)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            data = f"{self._count_dropped() if line == _GAP else line}\n".encode()
            with contextlib.suppress(OSError):  # a full disk, or a reader that has gone
                while data:
                    data = data[os.write(self._descriptor, data) :]

    def _count_dropped(self) -> str:
        """The line for a gap. It does not pass through `emit`, which might drop it too."""
        self.acquire()
        dropped, self._dropped = self._dropped, 0
        self.release()
        fields = {"lines": dropped, "reason": "The log was not read fast enough."}
        record = {"msg": "dropped", "levelname": "WARNING", "fields": fields}
        return self.format(logging.makeLogRecord(record))


def _log_uncaught(it: Any) -> None:
    """What ends a thread or a finalizer. Python would print it as it is, on many lines."""
    _logger.error("Nothing caught this.", exc_info=(it.exc_type, it.exc_value, it.exc_traceback))


@contextlib.contextmanager
def logging_to_stderr(*, as_json: bool, tokens: Sequence[str]) -> Iterator[None]:
    """Meanwhile warnings, uncaught errors and other libraries' records go the same way."""
    handler = BackgroundHandler(sys.stderr.fileno(), LineFormatter(as_json=as_json, tokens=tokens))
    # A client that does not speak HTTP is told so. The error would quote its bytes.
    handler.addFilter(
        lambda it: not isinstance(it.exc_info and it.exc_info[1], HttpProcessingError)
    )
    logging.root.addHandler(handler)
    _logger.setLevel(INFO)
    hooks = threading.excepthook, sys.unraisablehook
    threading.excepthook = sys.unraisablehook = _log_uncaught
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", PreheatWarning)  # what happens again is news again
            warnings.showwarning = lambda text, *_, **__: log("message", WARNING, text=str(text))
            yield
    finally:
        threading.excepthook, sys.unraisablehook = hooks
        logging.root.removeHandler(handler)
        handler.finish()
